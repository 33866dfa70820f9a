"""One Trainer's private attributes and ways of calling, behind typed methods."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal, TypeVar, cast

import torch

from ...base.report import NamedStep, Report, store_report
from ...storage.report_file import write_report
from .loops import Loops
from .namespace import Namespace

if TYPE_CHECKING:
    from pytorch_lightning import Callback, Trainer
    from pytorch_lightning.callbacks import Timer
    from pytorch_lightning.profilers import Profiler
    from pytorch_lightning.strategies.launchers import _MultiProcessingLauncher

T = TypeVar("T")
_DEFAULT_COLLECTIVE_SECONDS = 1800.0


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
        self.log_name = f"{lightning.name}.graceful"
        self.is_time_up = False
        """Whether a Timer has asked for a stop. It broadcasts that, so all ranks have the same answer."""

    @property
    def call_name(self) -> str:
        return self.trainer.state.fn.value if self.trainer.state.fn else ""

    @property
    def epoch(self) -> int:
        return self.trainer.current_epoch

    @property
    def step(self) -> int:
        return self.trainer.global_step

    @property
    def is_training(self) -> bool:
        return self.trainer.training

    @property
    def should_stop(self) -> bool:
        return self.trainer.should_stop

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self.trainer.should_stop = value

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

    def check_time(self, check: Callable[[], object]) -> None:
        """Runs a Timer's check, whose answer shows only in ``should_stop``."""
        was_set, self.should_stop = self.should_stop, False
        try:
            check()
            self.is_time_up = self.is_time_up or bool(self.should_stop)
        finally:
            self.should_stop = was_set or self.should_stop

    @property
    def saves_pruning_as_permanent(self) -> bool:
        return any(each._make_pruning_permanent for each in self.callbacks_of(self.pl.callbacks.ModelPruning))

    # Hooks

    @property
    def current_hook(self) -> str | None:
        return self.trainer.lightning_module._current_fx_name

    def call_step(self, step: Callable[..., object], /, *args: object, **kwargs: object) -> None:
        """A step can end its loop with ``StopIteration``. Lightning then names it as the current hook for good."""
        outer_hook = self.current_hook
        try:
            step(*args, **kwargs)
        except StopIteration:
            self.trainer.lightning_module._current_fx_name = outer_hook
            raise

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

    def implements(self, receiver: object, hook: str) -> bool:
        base = self.pl.Callback if isinstance(receiver, self.pl.Callback) else self.pl.LightningModule
        return hook in vars(receiver) or getattr(type(receiver), hook, None) is not getattr(base, hook)

    def is_bookkeeper(self, callback: object) -> bool:
        """Whether it is a progress bar, or another of Lightning's own that change themselves only in an end hook."""
        known = self.pl.callbacks
        kinds = (known.ModelCheckpoint, known.Timer, known.EarlyStopping)
        return isinstance(callback, known.ProgressBar) or type(callback) in kinds

    def changes_only_itself(self, receiver: object, hook: str) -> bool:
        """Whether it is a hook of Lightning's own that leaves the model and the generators alone."""
        known = self.pl.callbacks
        kinds = (known.ModelCheckpoint, known.ProgressBar, known.Timer, known.EarlyStopping)
        home = str(getattr(getattr(receiver, hook), "__module__", ""))
        return isinstance(receiver, kinds) and home.startswith(self.lightning.name)

    def may_be_repeated_after_batch(self, receiver: object) -> bool:
        """Whether its ``on_train_batch_end`` changes nothing that is saved, and has no collective."""
        hook, known = "on_train_batch_end", self.pl.callbacks
        if not self.implements(receiver, hook):
            return True
        if isinstance(receiver, known.ModelCheckpoint):
            is_idle = receiver._every_n_train_steps < 1 and receiver._train_time_interval is None
        else:
            is_idle = isinstance(receiver, known.ProgressBar)
        return is_idle and self.changes_only_itself(receiver, hook)

    @property
    def steps_by_itself(self) -> bool:
        """Whether the module's own code calls the optimizers."""
        module = self.trainer.lightning_module
        return not module.automatic_optimization or self.implements(module, "optimizer_step")

    @property
    def validation_batch(self) -> int:
        """Of the batch that the validation of a ``fit`` is at, or the number of its batches once it is over."""
        return self.loops.epoch_loop.val_loop.batch_progress.current.completed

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
    def rank(self) -> int:
        return self.trainer.global_rank

    @property
    def world_size(self) -> int:
        return self.trainer.world_size

    @property
    def local_ranks(self) -> range:
        first = self.trainer.node_rank * self.trainer.num_devices
        return range(first, first + self.trainer.num_devices)

    @property
    def collective_timeout(self) -> float:
        timeout = getattr(self.trainer.strategy, "_timeout", None)
        return _DEFAULT_COLLECTIVE_SECONDS if timeout is None else float(timeout.total_seconds())

    def launch(self, work: Callable[[], T]) -> T:
        launcher = self.trainer.strategy.launcher
        return work() if launcher is None else cast(T, launcher.launch(work, trainer=self.trainer))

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
    def are_weights_sharded(self) -> bool:
        """Or the optimizer's state, so that no rank can make a checkpoint by itself."""
        known, kind = self.pl.strategies, type(self.trainer.strategy)
        # A strategy that writes its own kind of checkpoint could not load the plain one that a survivor writes.
        is_sharding = (
            issubclass(kind, known.ParallelStrategy) and kind.save_checkpoint is not known.Strategy.save_checkpoint
        )
        return is_sharding or any(hasattr(each, "consolidate_state_dict") for each in self.trainer.optimizers)

    @property
    def has_open_sharded_pass(self) -> bool:
        """The first FSDP gives no state in the middle of a forward or backward pass, and DeepSpeed keeps its own."""
        batches, known = self.loops.batch_trackers.current, self.pl.strategies
        is_open = batches.started > batches.processed or self.trainer.validating
        return is_open and isinstance(self.trainer.strategy, known.FSDPStrategy | known.DeepSpeedStrategy)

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

    def note_entered_loops(self) -> None:
        self.has_entered_loops = True

    def note_torn_down(self) -> None:
        self.is_torn_down = True

    def clear_stage(self) -> None:
        self.trainer.state.stage = None

    def store_report(self, report: Report) -> None:
        store_report(self.trainer, report)

    def write_report(self, report: Report) -> None:
        # Not `trainer.log_dir`, which is a collective and falls back on the working directory.
        logger = self.trainer.logger
        if logger is not None and (directory := logger.log_dir or logger.save_dir) and self.trainer.is_global_zero:
            write_report(str(directory), report)

    def let_tuner_exit(self, work: Callable[[], T]) -> T | None:
        """The Tuner leaves ``fit`` by an exception once it has its answer. That is a normal end."""
        try:
            return work()
        except self.tuner_exit:
            pass
        self.pl.trainer.call._call_teardown_hook(self.trainer)
        self.trainer._teardown()
        self.set_status("finished")
        self.clear_stage()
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
