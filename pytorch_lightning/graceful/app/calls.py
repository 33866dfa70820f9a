"""Puts together the right kind of run for each Trainer call."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from ..base.console import warn
from ..base.log import note_swallowed
from ..base.settings import SettingError, Settings, current_settings, is_enabled
from ..control.call import perform_call
from ..control.deadlines import Watchdog
from ..control.ranks.group import Group
from ..control.ranks.news import News
from ..control.run import as_current
from ..control.signals import STOP_SIGNALS
from ..lightning.internals.host import Host
from ..lightning.internals.namespace import Namespace
from ..lightning.run import Run
from ..lightning.spawned import Launcher
from .patch import EXACT_RESUME, RANKS, SAFE_STOPS, Method

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

ApplyLayers = Callable[[Namespace], Collection[str]]


def entering(lightning: Namespace, apply_layers: ApplyLayers, stock: Method) -> Method:
    def call_trainer(trainer: "Trainer", trainer_fn: Method, *args: object, **kwargs: object) -> object:
        host = Host(trainer, lightning)
        try:
            settings = current_settings() if is_enabled() else None
        except SettingError:
            host.set_status("initializing")
            host.clear_stage()
            raise
        is_known = host.is_single_process or (host.uses_process_group and RANKS not in apply_layers(lightning))
        if settings is None or not is_known:
            with as_current(None):
                return stock(trainer, trainer_fn, *args, **kwargs)
        call = _Call(trainer, trainer_fn, lightning, apply_layers, settings)
        if host.spawner is None:
            return call.perform(None, *args, **kwargs)
        in_rank = replace(call, settings=settings._replace(on_interrupt="raise"))
        return Launcher(host, settings, call.signals()).launch(in_rank.perform, *args, **kwargs)

    return call_trainer


@dataclass
class _Call:
    """All of it can be pickled for a spawned rank."""

    trainer: "Trainer"
    trainer_fn: Method
    lightning: Namespace
    apply_layers: ApplyLayers
    settings: Settings

    def perform(self, news: News | None, /, *args: object, **kwargs: object) -> object:
        off, settings = self.apply_layers(self.lightning), self.settings
        if SAFE_STOPS in off:
            settings = settings._replace(stop_timeout=None, stall_timeout=None)
        run = Run(self.trainer, self.lightning, settings, () if SAFE_STOPS in off else self.signals())
        watchdog = Watchdog(run)
        if not run.host.is_single_process:
            run.safe_points.share_with(Group(run, watchdog, news))
        with ExitStack() as undo:
            if settings.has_deadline or run.outer is not None:
                undo.enter_context(run.hooks.counting_actions(run.note_progress))
            if EXACT_RESUME not in off:
                _steer(run, undo)
            return perform_call(run, watchdog, partial(self.trainer_fn, *args, **kwargs))

    def signals(self) -> set[int]:
        signals = {*STOP_SIGNALS, *self.settings.stop_signals}
        if EXACT_RESUME not in self.apply_layers(self.lightning):
            signals.update(filter(None, [Host(self.trainer, self.lightning).requeue_signal]))
        return signals


def _steer(run: Run, undo: ExitStack) -> None:
    try:
        from .patches.resume import following

        undo.enter_context(following(run))
    except SettingError:
        raise
    except Exception as error:
        note_swallowed(error, "prepare for saves and resumes")
        warn(f"lightning-graceful will save no stop checkpoint, and a resume is not exact: {error!r}")
