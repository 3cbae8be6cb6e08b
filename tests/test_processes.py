"""The failures of worker processes, and how a program that uses the loader ends."""

import signal
import sysconfig

import pytest

from tests.support import PATIENCE, run_script, start_script


def test_inside_a_daemonic_process_with_no_fork_or_spawn(tmp_path):
    out, _ = run_script(
        """
        import multiprocessing, sys, threading
        from torch.utils.data import DataLoader
        from aioloader import AioLoader
        from tests.support import AsyncNumbers, Numbers, flat

        def child():
            try:
                list(DataLoader(Numbers(4), num_workers=2))
            except AssertionError as error:
                print(error)
            events = []
            starts = ("os.fork", "os.posix_spawn", "os.exec", "os.system", "subp", "_posixsub")
            sys.addaudithook(lambda event, _: event.startswith(starts) and events.append(event))
            together = threading.Barrier(4, timeout=30)
            dataset = Numbers(4, lambda index: (together.wait(), index)[1])
            print(flat(AioLoader(dataset, 2, progress=True)), flat(AioLoader(AsyncNumbers(2))))
            print(events, flush=True)

        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join()
        sys.exit(process.exitcode)
        """,
        tmp_path,
    )
    assert out.splitlines() == [
        "daemonic processes are not allowed to have children",
        "[0, 1, 2, 3] [0, 1]",
        "[]",
    ]


def test_5000_batches_stay_alive_under_128_descriptors(tmp_path):
    out, _ = run_script(
        """
        import os, resource, torch
        from torch.utils.data import DataLoader
        from aioloader import AioLoader
        from tests.support import AsyncNumbers, Numbers

        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        for kind in (Numbers, AsyncNumbers):
            kept = list(AioLoader(kind(10_000, torch.tensor), batch_size=2, num_workers=2))
            print(len(kept), any(batch.is_shared() for batch in kept))
        try:
            list(DataLoader(Numbers(10_000), 2, num_workers=1, multiprocessing_context="fork"))
        except (RuntimeError, OSError) as error:
            print(error, flush=True)
        """,
        tmp_path,
    )
    assert out.splitlines()[:2] == ["5000 False"] * 2
    assert "ancdata" in out or "Too many open files" in out


def test_a_used_loader_works_in_a_child_that_the_user_forks(tmp_path):
    out, _ = run_script(
        """
        import os, sys
        from aioloader import AioLoader
        from tests.support import AsyncNumbers, Numbers, flat

        for kind in (Numbers, AsyncNumbers):
            loader = AioLoader(kind(600), batch_size=2, num_workers=2, persistent_workers=True)
            batches = iter(loader)
            next(batches)
            if os.fork() == 0:
                try:
                    next(batches)
                except RuntimeError as error:
                    print("fork" in str(error), flat(loader) == list(range(600)), flush=True)
                sys.exit()
            assert os.wait()[1] == 0
            print(flat(batches) == list(range(2, 600)), flush=True)
        """,
        tmp_path,
    )
    assert out.split() == ["True"] * 6


PROGRAM = """
    import asyncio, logging, signal, sys, threading, torch
    from aioloader import AioLoader
    from tests.support import AsyncNumbers, Numbers

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    # Development mode logs callbacks over 0.1 s, and one garbage collection takes longer.
    logging.getLogger("asyncio").addFilter(lambda record: " took " not in record.getMessage())
    case, how = sys.argv[1:]
    said = threading.Lock()

    def ready():
        if said.acquire(blocking=False):
            print("ready", flush=True)

    def forever(index):
        if index < 4:
            return index
        ready()
        threading.Event().wait()

    def compute(index):
        if index > 40:
            ready()
        return (torch.rand(200, 200) @ torch.rand(200, 200)).sum()

    async def await_forever(index):
        if index >= 4:
            ready()
            await asyncio.Event().wait()
        return index

    loader = {
        "start-up": lambda: AioLoader(Numbers(9), worker_init_fn=lambda _: forever(9)),
        "mid-epoch": lambda: AioLoader(Numbers(10**6, compute), 4),
        "inline": lambda: AioLoader(Numbers(10**6, compute), 4, num_workers=0),
        "stuck thread": lambda: AioLoader(Numbers(99, forever), 4),
        "stuck task": lambda: AioLoader(AsyncNumbers(99, await_forever), 4),
        "stuck to_thread": lambda: AioLoader(
            AsyncNumbers(99, lambda index: asyncio.to_thread(forever, index)), 4
        ),
    }[case]()

    async def main():
        async for batch in loader:
            pass

    if how == "async":
        asyncio.run(main())
    elif how == "exit":
        batches = iter(loader)
        next(batches)
    else:
        with loader:
            for batch in loader:
                pass
"""


@pytest.mark.parametrize(
    ("case", "how"),
    [
        ("start-up", "for"),
        ("mid-epoch", "for"),
        ("inline", "for"),
        ("stuck thread", "for"),
        ("stuck task", "for"),
        ("stuck to_thread", "for"),
        ("stuck thread", "async"),
        ("stuck task", "async"),
    ],
)
def test_ctrl_c_gives_one_traceback_and_exits(tmp_path, case, how):
    with start_script(PROGRAM, tmp_path, case, how) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            process.send_signal(signal.SIGINT)
            _, err = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGINT
    assert err.endswith("KeyboardInterrupt\n")
    # asyncio.run chains its own CancelledError to the KeyboardInterrupt.
    assert err.count("Traceback") == (2 if how == "async" else 1)
    assert "Exception ignored" not in err


@pytest.mark.parametrize("case", ["mid-epoch", "stuck thread", "stuck task", "stuck to_thread"])
def test_a_program_that_just_ends_exits_quietly(tmp_path, case):
    _, err = run_script(PROGRAM, tmp_path, case, "exit", env={"PYTHONDEVMODE": "1"}, timeout=90)
    assert err == ""


def test_exit_is_quiet_where_python_refuses_new_threads(tmp_path):
    """Early releases of 3.12 refuse them during exit. The script makes every Python do so."""
    out, err = run_script(
        """
        import asyncio, atexit, threading
        from aioloader import AioLoader
        from tests.support import AsyncNumbers

        class Entered(AsyncNumbers):
            async def __aenter__(self):
                pass

            async def __aexit__(self, *exc_info):
                await asyncio.to_thread(print, "left")

        def refuse(thread):
            raise RuntimeError("can't create new thread at interpreter shutdown")

        loader = AioLoader(Entered(4))
        list(loader)
        atexit.register(setattr, threading.Thread, "start", refuse)  # runs before the loader's hook
        """,
        tmp_path,
    )
    assert (out, err) == ("left\n", "")


def test_the_trainers_settings_are_left_alone(tmp_path):
    run_script(
        """
        import asyncio, signal, sys, threading, warnings, torch
        from aioloader import AioLoader
        from tests.support import KINDS

        def settings():
            with warnings.catch_warnings(action="ignore"):
                policy = type(asyncio.get_event_loop_policy())
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            return policy, handlers, sys.getswitchinterval(), torch.get_num_threads()

        before = settings()
        for kind in KINDS:
            for workers in (None, 0):
                for batch in AioLoader(kind(4), num_workers=workers):
                    assert settings() == before
        """,
        tmp_path,
    )


def test_the_demo_trains_and_reports(tmp_path):
    # torch.optim imports triton, which would switch the GIL back on, with a warning.
    env = {"PYTHON_GIL": "0"} if sysconfig.get_config_var("Py_GIL_DISABLED") else {}
    source = "from aioloader.__main__ import main; raise SystemExit(main(['demo']))"
    out, err = run_script(source, tmp_path, env=env)
    assert "epoch 1" in err and "Warning" not in err and "Traceback" not in err
    assert int(out.split("accuracy ")[-1].split("%")[0]) > 90
    assert "serial read" in out and "bottleneck" in out
