import pytest

from kvstore.base.units import format_size, parse_size
from kvstore.store.arena import create_arena, memory_limit
from kvstore.wire.address import Address


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        ("2G", 2 * 10**9),
        ("2gb", 2 * 10**9),
        ("2Gi", 2 << 30),
        ("1.5 GiB", 3 << 29),
        (" 512mib\r\n", 512 << 20),
        (".5k", 500),
        ("1TiB", 1 << 40),
        ("4096", 4096),
        ("64 B", 64),
    ],
)
def test_sizes_as_people_write_them(text, size_bytes):
    assert parse_size(text) == size_bytes


@pytest.mark.parametrize(
    "text", ["2GB!", "", "GiB", "-1G", "0", "0.1", "1,5G", "2 G B", "2iB", "nan", "9" * 5000]
)
def test_a_bad_size_is_named(text):
    with pytest.raises(ValueError, match=r"not a size|less than one byte") as error:
        parse_size(text)
    assert repr(text) in str(error.value)


def test_sizes_are_printed_short():
    sizes = [0, 1023, 65536, 3 << 29, 1 << 50]
    assert list(map(format_size, sizes)) == ["0 B", "1023 B", "64 KiB", "1.5 GiB", "1024 TiB"]


@pytest.mark.parametrize("text", ["127.0.0.1:7400", "[::1]:0", "shard-0.kv.svc.:65535"])
def test_addresses_read_back(text):
    assert str(Address.parse(f" {text}\n")) == text


@pytest.mark.parametrize(
    "text", ["host", ":7400", "host:65536", "a..b:1", "::1:7400", "http://a:1"]
)
def test_a_bad_address_is_named(text):
    with pytest.raises(ValueError, match="is not HOST:PORT"):
        Address.parse(text)


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": "536870912"}),
        ("0::/pod/shard", {"pod/shard/memory.max": "max", "pod/memory.max": "536870912"}),
        ("5:cpu:/x\n4:memory:/docker/1\n0::/", {"memory/memory.limit_in_bytes": "536870912"}),
    ],
)
def test_an_arena_over_the_containers_limit_is_refused(tmp_path, monkeypatch, groups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr("kvstore.store.arena.memory_limit", lambda: memory_limit(tmp_path))
    with pytest.raises(ValueError, match=r"2 GiB .* container's memory limit of 512 MiB"):
        create_arena(2 << 30)
