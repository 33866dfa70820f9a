"""The functions of Lightning that are patched for time limits and for saves at an error."""

from ...base.seam import Seam

CHECK_TIME = Seam(".callbacks:Timer._check_time_remaining", "self trainer .should_stop")
FETCH_FOR_STEP = Seam(".loops.fetchers:_PrefetchDataFetcher.__next__", "self")
CLOSURE = Seam(".loops.optimization.automatic:Closure.__call__", "self")
AFTER_CLOSURE = Seam(".plugins.precision:Precision._after_closure", "self model optimizer")
CALLBACK_HOOKS = Seam(".trainer.call:_call_callback_hooks", "trainer hook_name .profile")
MODULE_HOOK = Seam(".trainer.call:_call_lightning_module_hook", "trainer hook_name")
CHECKPOINTER_ON_EXCEPTION = Seam(".callbacks:ModelCheckpoint.on_exception", "self trainer")
