"""Loaded after conda's torch, NIXL's bindings crash the process: each brings its own protobuf."""

import nixl_cu12._bindings  # noqa: F401
