"""Puts together the right kind of run for each Trainer call."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..checkpoints.keeper import make_keeper
from ..configuration import SettingError, Settings, current_settings, is_enabled
from ..ranks.run import RankRun
from ..report_file import write_report
from ..slurm import requeue_signal
from ..stopping.call import _call_and_handle_interrupt
from ..stopping.run import Run, without_current_run
from ..stopping.signals import STOP_SIGNALS
from .namespace import Namespace


def call_trainer(
    lightning: Namespace,
    stock: Callable[..., Any],
    trainer: Any,
    trainer_fn: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    try:
        settings = current_settings() if is_enabled() else None
    except SettingError:
        trainer.state.status, trainer.state.stage = lightning.get(".trainer.states:TrainerStatus.INITIALIZING"), None
        raise
    strategy, launchers = trainer.strategy, lightning.get(".strategies.launchers")
    is_single = strategy.launcher is None and trainer.world_size == 1
    if settings is None or not (is_single or _uses_process_group(lightning, strategy)):
        with without_current_run():
            return stock(trainer, trainer_fn, *args, **kwargs)
    signals = _signals(trainer, lightning)
    if isinstance(strategy.launcher, launchers._MultiProcessingLauncher):
        from ..ranks.spawned import LauncherRun  # late, to keep activation short

        return LauncherRun(trainer, lightning, settings, signals).launch(_spawned_run, trainer_fn, *args, **kwargs)
    run = (Run if is_single else RankRun)(trainer, lightning, settings, signals)
    _equip(run)
    return _call_and_handle_interrupt(run, trainer_fn, *args, **kwargs)


def _uses_process_group(lightning: Namespace, strategy: Any) -> bool:
    """Others, such as XLA, stay with Lightning's own handling: their ranks cannot be told to stop together."""
    strategies, launchers = lightning.get(".strategies"), lightning.get(".strategies.launchers")
    known = (type(None), launchers._SubprocessScriptLauncher, launchers._MultiProcessingLauncher)
    families = (strategies.DDPStrategy, strategies.FSDPStrategy, strategies.ModelParallelStrategy)
    return isinstance(strategy, families) and type(strategy.launcher) in known


def _signals(trainer: Any, lightning: Namespace) -> tuple[int, ...]:
    requeue = requeue_signal(trainer, lightning)
    return STOP_SIGNALS if requeue is None or requeue in STOP_SIGNALS else (*STOP_SIGNALS, requeue)


def _equip(run: Run) -> None:
    run.keeper = make_keeper(run)
    run.publish = partial(write_report, run.trainer)


def _spawned_run(trainer: Any, lightning: Namespace, settings: Settings, launcher_news: Any) -> RankRun:
    # A spawned rank unpickles its Trainer, so no entry point has run here. The import is late because it is circular.
    from .apply import apply_seams

    apply_seams(lightning)
    run = RankRun(trainer, lightning, settings, _signals(trainer, lightning), launcher_news)
    _equip(run)
    return run
