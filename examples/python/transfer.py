"""Starts two agents, and moves a KV cache between NumPy arrays that differ in layout.

python transfer.py [quic|tls|plain|tcp|rdma]
"""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import kvferry

# The wheel puts the command beside the interpreter.
COMMAND = Path(sys.executable).with_name("kvferry")
COMMAND = COMMAND if COMMAND.exists() else Path("kvferry")


def start_agent(stack: ExitStack, socket: Path, identity: Path, transport: str) -> kvferry.Client:
    options = [f"--socket={socket}", f"--identity={identity}", f"--transport={transport}"]
    agent = subprocess.Popen([COMMAND, "agent", "--listen=127.0.0.1:0", *options])
    stack.enter_context(agent)
    stack.callback(agent.terminate)
    return stack.enter_context(kvferry.Client(socket, wait=30))


def transfer(prefill: kvferry.Client, decode: kvferry.Client) -> None:
    # 4 layers of K and V, each [blocks, heads, tokens, dim].
    source = np.random.default_rng(0).random((4, 2, 64, 8, 16, 128), np.float32)
    # Decode has blocks of 32 tokens and keeps them token-major, which is only a matter of strides.
    target = np.zeros((4, 2, 32, 32, 8, 128), np.float32).swapaxes(3, 4)
    prefill_pool = prefill.register([(k, v) for k, v in source])
    decode_pool = decode.register([(k, v) for k, v in target])

    with prefill_pool.offer([7, 3], tokens=32, fingerprint=b"model and prompt") as offer:
        stats = decode_pool.pull([offer.ticket], [5], fingerprint=b"model and prompt").wait()
        end = offer.wait()

    sent = np.concatenate([source[:, :, 7], source[:, :, 3]], axis=-2)
    if not np.array_equal(target[:, :, 5], sent):
        raise SystemExit("the bytes differ")
    print(f"{stats.bytes} bytes arrived intact over {stats.transport}; the offer was {end}")


def main(transport: str = "quic") -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        identity = folder / "identity"
        subprocess.run([COMMAND, "certs", identity], check=True, stdout=subprocess.DEVNULL)
        transfer(*(start_agent(stack, folder / name, identity, transport) for name in "pd"))


if __name__ == "__main__":
    main(*sys.argv[1:])
