"""PyTorch on a real GPU. Run as a script, this needs no pytest, and fails if there is no GPU."""

import importlib.util
import os
import unittest

import kvferry
from harness import connect, start_agents

torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
SHAPE = (4, 2, 64, 8, 16, 128)


def noise(dtype):
    shape = (*SHAPE[:-1], SHAPE[-1] * dtype.itemsize)
    return torch.randint(0, 256, shape, dtype=torch.uint8, device="cuda").view(dtype)


def same(one, other):
    return torch.equal(*(tensor.contiguous().cpu().view(torch.uint8) for tensor in (one, other)))


@unittest.skipUnless(
    __name__ == "__main__"
    or (torch and "EMULATED_GPU_DIR" not in os.environ and torch.cuda.is_available()),
    "needs torch and a real GPU",
)
class TestCuda(unittest.TestCase):
    def setUp(self):
        agents = start_agents()
        clients = connect(agents.__enter__())
        self.addCleanup(agents.__exit__, None, None, None)
        self.prefill, self.decode = clients.__enter__()
        self.addCleanup(clients.__exit__, None, None, None)

    def move(self, source, target, **options):
        with self.prefill.register(source).offer(range(64), 1024) as offer:
            self.decode.register(target, **options).pull([offer.ticket], range(64)).wait()

    def test_gpu_tensors_of_each_type_move_to_another_layout_and_to_the_host(self):
        for dtype in (torch.bfloat16, torch.float16, torch.float8_e4m3fn):
            source = noise(dtype)
            token_major = noise(dtype).view(4, 2, 64, 16, 8, 128).transpose(3, 4)
            for target in (token_major, noise(dtype).cpu()):
                self.move(source, target)
                assert same(source, target), (dtype, target.device)

    def test_gpu_offers_wait_for_the_work_queued_on_their_stream(self):
        source, target, final = (noise(torch.bfloat16) for _ in range(3))
        prefill, decode = self.prefill.register(source), self.decode.register(target)
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**9)
            source.copy_(final)
        with prefill.offer(range(64), 1024, stream=stream) as offer:
            decode.pull([offer.ticket], range(64), stream=torch.cuda.current_stream()).wait()
        assert same(target, final)

    def test_gpu_transfers_wait_for_an_event_and_take_one_that_was_never_recorded(self):
        for kind in (torch.cuda.Event, torch.Event):
            source, target, final = (noise(torch.bfloat16) for _ in range(3))
            prefill, decode = self.prefill.register(source), self.decode.register(target)
            stream, filled = torch.cuda.Stream(), kind()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10**9)
                source.copy_(final)
                filled.record()
            with prefill.offer(range(64), 1024, stream=filled) as offer:
                decode.pull([offer.ticket], range(64), stream=kind()).wait()
            assert same(target, final), kind

    def test_gpu_tensors_off_the_current_device_register_and_leave_it_current(self):
        if torch.cuda.device_count() < 2:
            self.skipTest("needs two GPUs")
        source, target = noise(torch.bfloat16), noise(torch.bfloat16).to("cuda:1")
        self.move(source, target)
        assert torch.cuda.current_device() == 0
        assert same(source, target)

    def test_gpu_storage_is_viewed_by_torch_and_makes_a_direct_pool(self):
        source = noise(torch.bfloat16)
        storage = kvferry.DeviceStorage(source.nbytes)
        target = torch.as_tensor(storage, device="cuda").view(torch.bfloat16).view(SHAPE)
        self.move(source, target, direct=True)
        assert storage.read_at(0, storage.size) == source.cpu().view(torch.uint8).numpy().tobytes()

    def test_gpu_page_metadata_uploads_only_the_tail(self):
        metadata = kvferry.ChunkedPrefillPageMetadata(0, 8)
        assert metadata.update([7, 3], 32) == range(2)
        assert metadata.update([7, 3, 9], 40) == range(2, 3)
        assert torch.as_tensor(metadata.block_table, device="cuda")[:3].tolist() == [7, 3, 9]
        assert torch.as_tensor(metadata.seq_len, device="cuda").tolist() == [40]


if __name__ == "__main__":
    unittest.main()
