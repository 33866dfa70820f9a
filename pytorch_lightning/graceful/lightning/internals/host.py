"""One Trainer's private attributes and ways of calling, behind typed methods."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal, TypeVar, cast

import torch

from ...base.report import NamedStep
from .loops import Loops
from .namespace import Namespace

if TYPE_CHECKING:
    from pytorch_lightning import Callback, Trainer
    from pytorch_lightning.callbacks import Timer
    from pytorch_lightning.profilers import Profiler
    from pytorch_lightning.strategies.launchers import _MultiProcessingLauncher

T = TypeVar("T")


def callbacks_in(trainer: "Trainer") -> list["Callback"]:
    """The Trainer's own list, which Lightning does not declare."""
    return trainer.callbacks  # type: ignore[attr-defined, no-any-return]


class Host:
    def __init__(self, trainer: "Trainer", lightning: Namespace) -> None:
        self.trainer = trainer
        self.lightning = lightning
        self.pl = lightning.pl
        self.sigterm_exception: type[SystemExit] = self.pl.utilities.exceptions.SIGTERMException
        self.tuner_exit: type[Exception] = self.pl.utilities.exceptions._TunerExitException
        self.loops = Loops(trainer)
        self.has_entered_loops = self.is_torn_down = False

    @property
    def callbacks(self) -> list["Callback"]:
        return list(callbacks_in(self.trainer))

    @property
    def profiler(self) -> "Profiler":
        return cast("Profiler", self.trainer.profiler)  # type: ignore[attr-defined]

    @property
    def datamodule(self) -> object:
        return getattr(self.trainer, "datamodule", None)

    @property
    def is_dev_run(self) -> bool:
        return bool(self.trainer.fast_dev_run)  # type: ignore[attr-defined]

    @property
    def epochs_between_reloads(self) -> int:
        return int(self.trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]

    def callbacks_of(self, kind: type[T]) -> list[T]:
        return [callback for callback in self.callbacks if isinstance(callback, kind)]

    @property
    def timers(self) -> list["Timer"]:
        return self.callbacks_of(self.pl.callbacks.Timer)

    @property
    def is_time_up(self) -> bool:
        return any((left := timer.time_remaining()) is not None and left <= 0 for timer in self.timers)

    @property
    def saves_pruning_as_permanent(self) -> bool:
        return any(each._make_pruning_permanent for each in self.callbacks_of(self.pl.callbacks.ModelPruning))

    # Hooks

    @property
    def current_hook(self) -> str | None:
        return self.trainer.lightning_module._current_fx_name

    def call_hook(self, hook: str, *args: object) -> None:
        """On the callbacks, and then on the module."""
        self.pl.trainer.call._call_callback_hooks(self.trainer, hook, *args)
        self.pl.trainer.call._call_lightning_module_hook(self.trainer, hook, *args)

    def call_hook_on(self, receiver: object, hook: str, *args: object) -> None:
        trainer, module, call = self.trainer, self.trainer.lightning_module, self.pl.trainer.call
        outer_hook = module._current_fx_name
        try:
            if receiver is module:
                call._call_lightning_module_hook(trainer, hook, *args)
            elif receiver is trainer.strategy:
                call._call_strategy_hook(trainer, hook, *args)
            elif receiver is self.datamodule:
                call._call_lightning_datamodule_hook(trainer, hook, *args)
            elif callable(method := getattr(receiver, hook)):  # not profiled: a broken profiler must cost no hook
                module._current_fx_name = hook
                method(trainer, module, *args)
        finally:
            module._current_fx_name = outer_hook

    def receivers_of(self, hook: str) -> list[object]:
        """The callbacks and the module, in Lightning's order."""
        kinds = (self.pl.callbacks.EarlyStopping, self.pl.callbacks.Checkpoint) if hook == "on_train_epoch_end" else ()
        return sorted([*self.callbacks, self.trainer.lightning_module], key=lambda each: isinstance(each, kinds))

    @property
    def does_step_fetch(self) -> bool:
        """Whether the step takes ``dataloader_iter``."""
        fetcher = getattr(self.trainer._active_loop, "_data_fetcher", None)
        return isinstance(fetcher, self.pl.loops.fetchers._DataLoaderIterDataFetcher)

    # Small values between ranks. Every rank has to make the same calls.

    def minimum(self, value: int) -> int:
        with torch.inference_mode(False):
            tensor = torch.tensor([value], device=self.trainer.strategy.root_device)
            torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MIN)
        return int(tensor)

    def broadcast(self, value: T, source: int = 0) -> T:
        return self.trainer.strategy.broadcast(value, source)

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.trainer.world_size
        if len(values) > 1:
            with torch.inference_mode(False):  # gloo's thread writes to the tensors, and is not in that mode
                torch.distributed.all_gather_object(values, value)
        return values

    # How it is launched

    @property
    def is_single_process(self) -> bool:
        return self.trainer.strategy.launcher is None and self.trainer.world_size == 1

    @property
    def uses_process_group(self) -> bool:
        """Others, such as XLA, stay with Lightning's own handling: their ranks cannot be told to stop together."""
        strategy, strategies = self.trainer.strategy, self.pl.strategies
        known = (strategies.launchers._SubprocessScriptLauncher, strategies.launchers._MultiProcessingLauncher)
        families = (strategies.DDPStrategy, strategies.FSDPStrategy, strategies.ModelParallelStrategy)
        return isinstance(strategy, families) and (strategy.launcher is None or type(strategy.launcher) in known)

    @property
    def requeue_signal(self) -> int | None:
        environment = self.trainer._accelerator_connector.cluster_environment
        slurm = self.lightning.fabric.plugins.environments.SLURMEnvironment
        if isinstance(environment, slurm) and environment.auto_requeue and environment.requeue_signal is not None:
            return int(environment.requeue_signal)
        return None

    @property
    def spawner(self) -> "_MultiProcessingLauncher | None":
        launcher = self.trainer.strategy.launcher
        return launcher if isinstance(launcher, self.pl.strategies.launchers._MultiProcessingLauncher) else None

    @property
    def start_method(self) -> str:
        return self.spawner._start_method if self.spawner else "fork"

    def prepare_second_fit(self) -> Callable[[], None]:
        """A spawner refuses a second ``fit``. Returns what makes it forget the coming one, should that end badly."""
        spawner = self.spawner
        had_fit = spawner is not None and spawner._already_fit
        return lambda: setattr(spawner, "_already_fit", had_fit)

    # Ending a call

    def set_status(self, status: Literal["initializing", "finished", "interrupted"]) -> None:
        self.trainer.state.status = self.pl.trainer.states.TrainerStatus(status)

    def set_received_sigterm(self, value: bool) -> None:
        self.trainer._signal_connector.received_sigterm = value

    def let_tuner_exit(self, work: Callable[[], T]) -> T | None:
        """The Tuner leaves ``fit`` by an exception once it has its answer. That is a normal end."""
        try:
            return work()
        except self.tuner_exit:
            pass
        self.pl.trainer.call._call_teardown_hook(self.trainer)
        self.trainer._teardown()
        self.set_status("finished")
        self.trainer.state.stage = None
        return None

    def teardown_steps(self) -> Iterator[NamedStep]:
        trainer = self.trainer
        if not self.is_torn_down:
            yield f"{type(trainer.strategy).__name__}.teardown", trainer.strategy.teardown
            yield "tear down loops", self._tear_down_loops
            yield "move metrics to the CPU", trainer._logger_connector.teardown
            yield "restore signal handlers", trainer._signal_connector.teardown

    def _tear_down_loops(self) -> None:
        loop = self.trainer._active_loop
        if loop is None:
            return
        # Lightning's teardown asks the loaders for their length, which fails if their first `iter` never finished.
        fetcher = loop._data_fetcher
        if fetcher is not None and fetcher._combined_loader is not None and fetcher._combined_loader._iterator is None:
            fetcher._combined_loader.reset()
            loop._data_fetcher = None
        loop.teardown()
