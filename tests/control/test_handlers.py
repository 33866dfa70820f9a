"""Repeated presses, and other people's handlers and processes."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning_graceful import last_report
from lightning_graceful.control import request as stop_module
from lightning_graceful.control.request import StopRequest
from pytorch_lightning.utilities.exceptions import SIGTERMException

from support.jobs import Fork, output, signal_group, signal_self, wait_for
from support.training import At, Model, Spy, deadlock, loader, make_trainer

pytestmark = pytest.mark.short


def hang_under_presses():
    """A hook that never ends, while a user presses Ctrl+C again and again."""
    while True:
        signal_self()
        time.sleep(0.1)


def test_quick_presses_and_copies_from_workers_count_once():
    def mash():
        signal_group(signal.SIGINT)
        signal_self()
        signal_self()

    trainer = make_trainer(At("on_before_backward", mash))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(Model(), loader(num_workers=4))
    assert last_report(trainer).checkpoint and output().count("Ctrl+C") == 1


def test_a_second_press_leaves_a_hung_step():
    model, trainer = Model(), make_trainer(At("on_before_backward", hang_under_presses, nth=2))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(model, loader())
    assert (last_report(trainer).checkpoint, trainer.global_step, model.calls["on_train_end"]) == (None, 1, 1)


def test_a_press_during_shutdown_abandons_one_step_only():
    later = Spy()
    trainer = make_trainer(At("on_train_batch_end", signal_self), At("on_train_end", hang_under_presses), later)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(Model(), loader())
    assert [step.name for step in last_report(trainer).steps if step.outcome != "done"] == ["At.on_train_end"]
    assert "abandoned" in {step.outcome for step in last_report(trainer).steps} and later.calls["on_train_end"] == 1


def test_a_main_thread_stuck_in_c_is_ended_from_the_keyboard():
    def stick():
        Path("stuck").touch()
        deadlock()

    job = Fork(lambda: make_trainer(At("on_train_batch_end", stick)).fit(Model(), loader(num_workers=2)))
    wait_for(Path("stuck").exists)
    for _ in range(100):
        if job.has_ended():
            break
        job.signal(signal.SIGINT, group=True)
        time.sleep(0.2)
    assert job.wait(1) == -signal.SIGINT
    assert "does not answer" in job.output


@pytest.mark.parametrize("signum", [signal.SIGHUP, signal.SIGINT, signal.SIGTERM])
def test_an_ignored_signal_stays_ignored(signum):
    signal.signal(signum, signal.SIG_IGN)
    trainer = make_trainer(At("on_train_batch_end", lambda: signal_group(signum)))
    trainer.fit(Model(), loader(num_workers=2))
    assert trainer.global_step == 8 and signal.getsignal(signum) is signal.SIG_IGN


@pytest.mark.parametrize("signum", [signal.SIGHUP, signal.SIGINT])
def test_a_users_handler_stays_in_charge(signum):
    calls = []
    signal.signal(signum, lambda *_: calls.append(signum))
    trainer = make_trainer(At("on_train_batch_end", lambda: signal_group(signum)))
    trainer.fit(Model(), loader(num_workers=2))
    assert (calls, trainer.global_step) == ([signum], 8)


@pytest.mark.parametrize("installed", ["before", "in setup"])
def test_a_users_sigterm_handler_is_still_called(installed):
    calls = []

    def install():
        def handler(signum, frame):
            calls.append(signum)
            if callable(previous):
                previous(signum, frame)

        previous = signal.signal(signal.SIGTERM, handler)

    if installed == "before":
        install()
    stop = At("on_train_batch_end", lambda: signal_self(signal.SIGTERM))
    with pytest.raises(SIGTERMException):
        make_trainer(At("setup" if installed == "in setup" else None, install), stop).fit(Model(), loader())
    signal_self(signal.SIGTERM)
    assert calls == [signal.SIGTERM] * 2


def test_processes_that_a_hook_starts_behave_as_without_us():
    codes = []

    def start_and_terminate():
        for _ in range(20):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
            child.start()
            child.terminate()
            child.join()
            codes.append(child.exitcode)
        codes.append(subprocess.run(["sh", "-c", "kill -TERM $$; sleep 60"]).returncode)

    trainer = make_trainer(At("on_train_batch_end", start_and_terminate))
    trainer.fit(Model(), loader(num_workers=1))
    assert set(codes) == {-signal.SIGTERM} and trainer.global_step == 8


def test_handlers_masks_wakeup_fd_and_threads_are_as_before():
    def state():
        wakeup = signal.set_wakeup_fd(-1)
        signal.set_wakeup_fd(wakeup)
        handlers = {signum: signal.getsignal(signum) for signum in signal.valid_signals()}
        return handlers, signal.pthread_sigmask(signal.SIG_BLOCK, []), wakeup, threading.enumerate()

    async def main():
        heard = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, heard.set)
        before = state()
        hooks = [At("on_train_start", lambda: signal.signal(signal.SIGALRM, print))]
        hooks += [At("on_train_batch_end", lambda: (signal_self(signal.SIGUSR2), signal_self(signal.SIGTERM)))]
        with pytest.raises(SIGTERMException) as caught:
            make_trainer(*hooks).fit(Model(), loader(num_workers=2))
        wait_for(lambda: state() == before, 5)
        await asyncio.wait_for(heard.wait(), 5)
        assert caught.value.code == 143

    asyncio.run(main())


SIGNALS = st.sampled_from([signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
PLACES = ["setup", "on_fit_start", "on_train_start", "on_before_backward", "on_validation_batch_end"]
PLACES += ["on_train_epoch_end", "on_save_checkpoint", "on_exception", "on_train_end", "on_fit_end", "teardown"]


def test_no_request_is_lost_and_no_step_runs_twice():
    clock = [0.0]
    StopRequest.__init__.__defaults__ = (bool, lambda: clock[0])

    @settings(max_examples=120, derandomize=True, deadline=None, database=None)
    @given(
        st.lists(st.tuples(st.sampled_from(PLACES), SIGNALS, st.sampled_from([0, 0.3, 1.1])), min_size=1, max_size=5)
    )
    def check(plan):
        sent = []

        def send(signum, pause):
            clock[0] += pause
            sent.append(signum)
            signal_self(signum)

        senders = [
            type(f"Sender{n}", (At,), {})(hook, lambda s=s, p=p: send(s, p)) for n, (hook, s, p) in enumerate(plan)
        ]
        spy, raised = Spy(), None
        trainer = make_trainer(spy, *senders, max_epochs=1)
        try:
            trainer.fit(Model(), loader(8), loader(8))
        except (KeyboardInterrupt, SIGTERMException) as error:
            raised = error
        assert (raised is not None) == bool(sent)
        assert set(Counter(step.name for step in last_report(trainer).steps).values()) <= {1}
        assert spy.calls["on_exception"] == bool(sent) and spy.calls["on_train_end"] == spy.calls["on_train_start"]
        if sent:
            assert last_report(trainer).signal == sent[0].name

    check()


def test_the_rules_for_presses():
    now = [0.0]
    stop = StopRequest(SystemExit, clock=lambda: now[0])
    stop.begin_working()

    def press_after(seconds):
        now[0] += seconds
        stop.receive(signal.SIGINT)
        return stop.is_urgent, stop.unanswered is not None

    stop.hear(signal.SIGINT)
    assert press_after(0.9) == (False, False)
    assert press_after(0.2) == (True, False)
    assert press_after(stop_module.ANSWER_SECONDS - 0.5) == (True, False)
    stop.answer()
    assert press_after(5) == (True, False)
    assert press_after(stop_module.ANSWER_SECONDS) == (True, True)


def test_descriptors_above_1023_are_no_obstacle():
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    while os.dup(0) < 1100:
        pass
    with pytest.raises(KeyboardInterrupt):
        make_trainer(At("on_train_batch_end", signal_self)).fit(Model(), loader(num_workers=1))
    assert "Traceback" not in output()
