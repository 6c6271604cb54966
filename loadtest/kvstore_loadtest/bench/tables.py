"""The benchmark's report for a terminal."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from kvstore.base.units import format_size
from kvstore_loadtest.bench import Report, comparison
from kvstore_loadtest.bench.lookups import LOOKUP_KEYS
from kvstore_loadtest.seaweed import weed_program


def print_tables(report: Report) -> None:
    console = Console(markup=False)
    console.print(f"{report.machine}\nWorking set: {format_size(report.working_set_bytes)}\n")
    grids = (comparison.cpu_times, comparison.leads, comparison.streams)
    tables = [_throughput(report), *(_of_grid(make(report)) for make in grids)]
    for table in (*tables, *(make(report) for make in (_lookups, _scale, _tiers, _restarts))):
        if table.rows:
            console.print(table)
    if any(row.read_limit is None for row in report.tiers):
        console.print("The drive's limits are left out: fio is not on PATH.")
    if report.tiers and not weed_program():
        console.print("S3 is left out: SeaweedFS's weed is not on PATH.")
    if not report.has_redis:
        console.print("Redis is left out: neither redis-server nor valkey-server is on PATH.")


def _table(title: str, *headers: str) -> Table:
    columns = (Column(header, justify="right") for header in headers)
    return Table(*columns, title=title, title_justify="left", box=box.SIMPLE, padding=(0, 1, 0, 0))


def _of_grid(grid: comparison.Grid) -> Table:
    table = _table(grid.title, *grid.header)
    for row in grid.rows:
        table.add_row(*row)
    return table


def _throughput(report: Report) -> Table:
    table = _table(
        "GB/s. The limit is a bare TCP stream for those that use TCP, else a bare memory copy",
        *("Clients", "Block", "Store", "Put", "Get", "Limit"),
        *("Put/\nlimit", "Get/\nlimit", "Put/\nRedis", "Get/\nRedis"),
    )
    peers = {(r.clients, r.block_bytes): r for r in report.throughput if r.store == "redis"}
    for row in report.throughput:
        put, get, limit = row.put_gb_per_s, row.get_gb_per_s, row.limit_gb_per_s
        ratios = [put / limit, get / limit]
        if (peer := peers.get((row.clients, row.block_bytes))) and peer is not row:
            ratios += [put / peer.put_gb_per_s, get / peer.get_gb_per_s]
        table.add_row(
            *(str(row.clients), format_size(row.block_bytes), row.store),
            *(f"{rate:.2f}" for rate in (put, get, limit)),
            *(f"{ratio:.2f}x" for ratio in ratios),
        )
    return table


def _lookups(report: Report) -> Table:
    table = _table(
        f"Lookup of {LOOKUP_KEYS} keys", "Clients", "Store", "Median µs", "p99 µs", "Redis/ours"
    )
    peers = {row.clients: row for row in report.lookups if row.store == "redis"}
    for row in report.lookups:
        peer = peers.get(row.clients, row)
        lead = "" if peer is row else f"{peer.median_us / row.median_us:.1f}x"
        table.add_row(
            str(row.clients), row.store, f"{row.median_us:.0f}", f"{row.p99_us:.0f}", lead
        )
    return table


def _scale(report: Report) -> Table:
    table = _table(
        f"Calls of {LOOKUP_KEYS} tiny blocks on a full shard",
        *("Blocks", "Bytes/block", "Lookup µs", "Get µs", "Put µs"),
    )
    for row in report.scale:
        figures = (row.overhead_bytes_per_block, row.lookup_us, row.get_us, row.put_us)
        table.add_row(f"{row.blocks:,}", *(f"{figure:.0f}" for figure in figures))
    return table


def _tiers(report: Report) -> Table:
    table = _table(
        "Lower tiers in GB/s. The limit is fio for the disk, bare parallel GETs for S3",
        *("Tier", "Block", "Via", "Get", "Get/\nlimit", "Write\nbehind", "Write/\nlimit"),
        *("Put", "Put/\nno tier"),
    )
    for row in report.tiers:
        cells = []
        for rate, limit in (
            (row.get, row.read_limit),
            (row.write_behind, row.write_limit),
            (row.put, row.put_without_tier),
        ):
            cells += [f"{rate:.2f}", f"{rate / limit:.2f}x" if limit else ""]
        table.add_row(row.tier, format_size(row.block_bytes), row.transport, *cells)
    return table


def _restarts(report: Report) -> Table:
    table = _table("Restart after SIGKILL", "Blocks on disk", "Serving after")
    for row in report.restarts:
        table.add_row(f"{row.blocks:,}", f"{row.serving_after_s:.2f} s")
    return table
