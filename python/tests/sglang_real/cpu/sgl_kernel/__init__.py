"""Stands in for SGLang's native kernels, which it always imports but has not published for CPUs."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*_, **__):
        raise NotImplementedError(f"the test environment has no sgl_kernel.{name}")

    return absent
