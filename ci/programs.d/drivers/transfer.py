"""Usage: transfer.py mooncake|nixl target|initiator ADDRESS

The target offers the bytes of target.in. The initiator reads them, and writes those of initiator.in in their
place. Each leaves what it got in ROLE.out. Neither uses a metadata server.
"""

import ctypes
import os
import pickle
import sys
import time
from pathlib import Path

library, role, address = sys.argv[1:]
data = Path(f"{role}.in").read_bytes()
size = len(data)
# The first half goes out, and the initiator reads into the second.
memory = ctypes.create_string_buffer(data, 2 * size)
start = ctypes.addressof(memory)


def offer(card: object) -> None:
    Path("card").write_bytes(pickle.dumps((card, start)))
    print("target is ready", flush=True)
    for _ in range(2400):
        if Path("over").exists():
            return
        time.sleep(0.1)


def mooncake() -> None:
    from mooncake.engine import TransferEngine

    engine = TransferEngine()
    assert engine.initialize(address, "P2PHANDSHAKE", "rdma", "") == 0
    assert engine.register_memory(start, 2 * size) == 0
    if role == "target":
        return offer(f"{address}:{engine.get_rpc_port()}")
    peer, remote = pickle.loads(Path("card").read_bytes())
    assert engine.transfer_sync_read(peer, start + size, remote, size) == 0
    assert engine.transfer_sync_write(peer, start, remote, size) == 0


def nixl() -> None:
    from nixl_cu12 import nixl_agent, nixl_agent_config

    agent = nixl_agent(role, nixl_agent_config(backends=["UCX"]))
    agent.register_memory([(start, 2 * size, 0, "")], "DRAM")
    if role == "target":
        return offer(agent.get_agent_metadata())
    card, remote = pickle.loads(Path("card").read_bytes())
    peer = agent.add_remote_agent(card)
    for operation, local in ("READ", start + size), ("WRITE", start):
        ends = (agent.get_xfer_descs([(at, size, 0)], "DRAM") for at in (local, remote))
        transfer = agent.initialize_xfer(operation, *ends, peer)
        state = agent.transfer(transfer)
        while state == "PROC":
            state = agent.check_xfer_state(transfer)
        assert state == "DONE"
        agent.release_xfer_handle(transfer)


{"mooncake": mooncake, "nixl": nixl}[library]()
Path(f"{role}.out").write_bytes(memory.raw[:size] if role == "target" else memory.raw[size:])
if library == "nixl":
    # With Debian 13's libnl it crashes in that library's destructor, without xroce too.
    os._exit(0)
