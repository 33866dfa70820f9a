"""Puts together the right kind of run for each Trainer call."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from ..base.console import warn
from ..base.log import note_swallowed
from ..base.process import STOP_SIGNALS
from ..base.settings import SettingError, Settings, current_settings, is_enabled
from ..control.call import perform_call
from ..control.deadlines import Watchdog
from ..control.ranks.group import Group
from ..control.ranks.news import News
from ..control.run import as_current
from ..lightning.internals.host import Host
from ..lightning.internals.namespace import Namespace
from ..lightning.run import Run
from ..lightning.spawned import Launcher
from .demands import refuse_unmet
from .patch import CONTINUING, EXACT_RESUME, RANKS, SAFE_STOPS, TEARDOWN, Method

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

ApplyLayers = Callable[[Namespace], Mapping[str, str]]


def entering(lightning: Namespace, apply_layers: ApplyLayers, stock: Method) -> Method:
    def call_trainer(trainer: "Trainer", trainer_fn: Method, *args: object, **kwargs: object) -> object:
        host = Host(trainer, lightning)
        try:
            settings = current_settings() if is_enabled() else None
            if settings is not None:
                refuse_unmet(settings, off := _layers_off_for(host, apply_layers(lightning)))
        except SettingError:
            host.set_status("initializing")
            host.clear_stage()
            raise
        if settings is None or TEARDOWN in off:
            with as_current(None):
                return stock(trainer, trainer_fn, *args, **kwargs)
        call = _Call(trainer, trainer_fn, lightning, apply_layers, settings)
        if host.spawner is None:
            return call.perform(None, *args, **kwargs)
        in_rank = replace(call, settings=settings._replace(on_interrupt="raise"))
        return Launcher(host, settings, call.signals()).launch(in_rank.perform, *args, **kwargs)

    return call_trainer


def _layers_off_for(host: Host, off: Mapping[str, str]) -> Mapping[str, str]:
    """A call on ranks that we cannot reach is stock Lightning's."""
    if host.is_single_process or (host.uses_process_group and RANKS not in off):
        return off
    reason = off.get(RANKS, "the strategy's ranks do not use torch.distributed's process group")
    return dict.fromkeys((TEARDOWN, SAFE_STOPS, CONTINUING), reason)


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
        run = Run(self.trainer, self.lightning, settings, () if SAFE_STOPS in off else self.signals())
        watchdog = Watchdog(run)
        if not run.host.is_single_process:
            run.safe_points.share_with(Group(run, watchdog, news))
        with ExitStack() as undo:
            if settings.has_deadline or run.outer is not None:
                undo.enter_context(run.hooks.counting_actions(run.note_progress))
            if CONTINUING not in off:
                _follow(run, undo, is_exact=EXACT_RESUME not in off)
            return perform_call(run, watchdog, partial(self.trainer_fn, *args, **kwargs))

    def signals(self) -> set[int]:
        signals = {*STOP_SIGNALS, *self.settings.stop_signals}
        if CONTINUING not in self.apply_layers(self.lightning):
            signals.update(filter(None, [Host(self.trainer, self.lightning).requeue_signal]))
        return signals


def _follow(run: Run, undo: ExitStack, *, is_exact: bool) -> None:
    try:
        from .patches.resume import following

        undo.enter_context(following(run, is_exact=is_exact))
    except SettingError:
        raise
    except Exception as error:
        note_swallowed(error, "prepare for saves and resumes")
        refuse_unmet(run.settings, {CONTINUING: repr(error)})
        warn(f"lightning-graceful will save no stop checkpoint, and a resume is not exact: {error!r}")
