"""The dispatch loop, a step's one native call: every thread runs through the same table of jobs.

A job is a grid of tiles, and a list of kernels to call on each. Each thread has its own run of a job's tiles and then
steals from the others'. Threads wait for work to be done, never for each other, so a late one holds nobody up.
"""

from collections.abc import Callable

from nextoken.arrays import ceil_div
from nextoken.backends.cpu.kernels.arithmetic import maximum, minimum, pause, prefetch
from nextoken.backends.cpu.kernels.calling import Record
from nextoken.backends.cpu.kernels.vector import (
    I32, I64, PTR, Value, Var, call_pointer, const, function, integer, loop, repeat, select, when,
)  # fmt: skip

JOB_FIELDS = ("wait", "domain", "rows", "width", "columns", "first_call", "stop_call")
CALL_HEADER = 3  # words before a call's arguments: its kernel, its width, and its own length in bytes

# The words of the control block. Each that threads contend for has two cache lines to itself.
SETTINGS = ("table", "first_job", "stop_job", "counts", "threads", "yield", "sleep", "sleep_time")
WORD_ROOM, RING = 128, 4
EPOCH, INSIDE, DONE, CLAIMS = (WORD_ROOM * i for i in range(1, 5))  # the epoch is odd while a step is open

SPINS, YIELDS = 2000, 4000  # about 50 microseconds, then about 2 milliseconds


def control_bytes(threads: int) -> int:
    return CLAIMS + threads * RING * WORD_ROOM


def _pointer(control: Value, name: str) -> Value:
    return Record(control, SETTINGS).pointer(name)


def _back_off(control: Value, tries: Var) -> None:
    """Spin, then let other threads have the core, then sleep."""
    count = tries.get()
    with when(count < SPINS):
        pause()
    with when((count >= SPINS) & (count < SPINS + YIELDS)):
        call_pointer(_pointer(control, "yield"))
    with when(count >= SPINS + YIELDS):
        call_pointer(_pointer(control, "sleep"), Record(control, SETTINGS)["sleep_time"].to("trunc", I32))
    tries.set(count + 1)


def _wait_while(control: Value, condition: Callable[[], Value]) -> None:
    tries = Var(0)
    with repeat(condition):
        _back_off(control, tries)


def _claims(control: Value, owner: Value, job: Value) -> Value:
    """The word that counts the tiles taken from one thread's run. Jobs take turns at a few, which so stay cached."""
    return control.at(CLAIMS + (owner * RING + job % RING) * WORD_ROOM)


def _claim(word: Value, job: Value, size: Value) -> Value:
    """Take the next of `size` tiles; `size` or more means that none is left. The word's high half names its job."""
    base, taken, trying = (job + 1) << 32, Var(0), Var(size)
    with repeat(lambda: trying.get() > 0):
        seen = word.load_atomic()
        taken.set(maximum(seen - base, 0))
        trying.set(0)
        with when(taken.get() < size):
            trying.set(select(word.exchange_if(seen, base + taken.get() + 1), integer(0), 1))
    return taken.get()


def _run_jobs(control: Value, thread: Value) -> None:
    settings, table = Record(control, SETTINGS), _pointer(control, "table")
    threads, stop_job, issued, unreported = settings["threads"], settings["stop_job"], Var(0), Var(0)

    def job_at(index: Value) -> Record:
        return Record(table.at(minimum(index, stop_job - 1) * (8 * len(JOB_FIELDS))), JOB_FIELDS)

    def unfinished() -> Value:
        return control.at(DONE).load_atomic() < issued.get()

    def report() -> None:
        with when(unreported.get() > 0):
            control.at(DONE).atomic("add", unreported.get())
        unreported.set(0)

    with loop(settings["first_job"], stop_job) as index:
        job, following = job_at(index), job_at(index + 1)
        barrier = (following["wait"] > 0) | (index + 1).equals(stop_job)
        # The weights push everything else out of the cache between one step and the next.
        prefetch(_claims(control, thread, index + 1), write=True)
        prefetch(job_at(index + 4).start)
        with loop(following["first_call"], following["stop_call"] + 64, 64) as offset:
            prefetch(table.at(offset))

        rows = _pointer(control, "counts").at(job["domain"] * 8).load(I64)
        with when(rows > 0):
            height = ceil_div(rows, ceil_div(rows, job["rows"]))
            across = ceil_div(job["width"], job["columns"])
            tiles = ceil_div(rows, height) * across
            issued.set(issued.get() + tiles)
            turn = Var(0)
            with repeat(lambda: turn.get() < threads):
                owner = (thread + turn.get()) % threads
                first, stop = (ceil_div(tiles * bound, threads) for bound in (owner, owner + 1))
                tile = Var(first)
                with repeat(lambda: tile.get() < stop):
                    tile.set(first + _claim(_claims(control, owner, index), index, stop - first))
                    with when(tile.get() < stop):
                        row, column = tile.get() // across * height, tile.get() % across * job["columns"]
                        _run_tile(table, job, thread, row, minimum(height, rows - row), column)
                        unreported.set(unreported.get() + 1)
                        tile.set(tile.get() + 1)
                turn.set(turn.get() + 1)
                with when(barrier):  # looking at another thread's word slows its owner, so first see if that is needed
                    report()
                    turn.set(select(unfinished(), turn.get(), threads))
        with when(barrier):
            report()
            _wait_while(control, unfinished)


def _run_tile(table: Value, job: Record, thread: Value, row: Value, rows: Value, column: Value) -> None:
    offset = Var(job["first_call"])
    with repeat(lambda: offset.get() < job["stop_call"]):
        call = table.at(offset.get())
        columns = minimum(job["columns"], call.at(8).load(I64) - column)
        call_pointer(call.load(PTR), call.at(8 * CALL_HEADER), thread, row, rows, column, columns)
        offset.set(offset.get() + call.at(16).load(I64))


def dispatch(control: Value, thread: Value, *_: Value) -> None:
    """Thread 0 opens a step, works on it, and returns when it is done. The others serve steps until none comes."""
    run_jobs, epoch, inside = function(PTR, I64)(_run_jobs), control.at(EPOCH), control.at(INSIDE)
    settings = Record(control, SETTINGS)
    with when(thread.equals(0)):
        with loop(0, settings["threads"]) as owner, loop(0, RING) as job:
            _claims(control, owner, job).store(const(I64, 0))
        control.at(DONE).store(const(I64, 0))
        epoch.atomic("add", 1)
        run_jobs(control, thread)
        epoch.atomic("add", 1)
        _wait_while(control, lambda: inside.load_atomic() > 0)
    with when(thread > 0):
        served, tries = Var(0), Var(0)
        with repeat(lambda: tries.get() < SPINS + YIELDS):
            _back_off(control, tries)
            now = epoch.load_atomic()
            with when((now % 2 > 0) & (now > served.get())):
                inside.atomic("add", 1)
                with when(epoch.load_atomic().equals(now)):  # still open, so thread 0 will wait for this one to leave
                    run_jobs(control, thread)
                inside.atomic("add", -1)
                served.set(now)
                tries.set(0)
