"""How commit 24b6fc4 wrote `entries.tar.xz`. Users' stores hold the same, so never let later code
write it. From the repository's root:

    old=$(mktemp -d) && git archive 24b6fc4 | tar -x -C $old
    cp -r tests/vllm/format_1 $old/tests/vllm
    (cd $old && PYTHONPATH=src $OLDPWD/.venv/bin/pytest tests/vllm/format_1/write.py)
    cp $old/tests/vllm/format_1/entries.tar.xz tests/vllm/format_1
"""

import io
import tarfile
from pathlib import Path

import kvtier
from tests.support.servers import files, flush, until
from tests.support.stores import S3, Valkey
from tests.vllm.format_1 import scenario

HERE = Path(__file__).parent


def test_write_the_fixture(lab):
    assert Path(kvtier.__file__).is_relative_to(HERE.parents[2])
    entries = {}
    for kind, store in (("valkey", Valkey), ("s3", S3)):
        with store(lab.folder / kind) as remote:
            disk = lab.folder / f"disk-beside-{kind}"  # the last one is kept
            _store_the_prompt(lab, disk, remote, large_weights=kind == "valkey")
            entries |= {f"{kind}/{name}": remote.get(name) for name in remote.names()}
    entries |= {f"disk/{path.relative_to(disk)}": path.read_bytes() for path in files(disk)}
    assert len(entries) == 3 * 4 * scenario.CHUNKS
    with tarfile.open(HERE / "entries.tar.xz", "w:xz") as archive:
        for name, content in sorted(entries.items()):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def _store_the_prompt(lab, disk, remote, large_weights):
    flags = ("--disk", disk, "--remote", remote.url, *scenario.SERVER_FLAGS)
    server = lab.server(*flags, env=remote.env)
    with scenario.engine(server, lab.folder, large_weights) as rig:
        rig.ask(scenario.PROMPT)
    flush(server)
    until(lambda: not server.status()["tiers"]["remote"]["pending_writes"])
    server.stop()
