"""The special cases of a pass. Each wraps its stages, or returns them as they are where it does not apply."""

from curvext._engine.run.plugins.deferring import defer_for_hook
from curvext._engine.run.plugins.grouping import group_layers
from curvext._engine.run.plugins.head import closed_form_head
from curvext._engine.run.plugins.reusing import reuse_gradient
from curvext._engine.run.plugins.scaling import unscale
from curvext._engine.run.plugins.scattering import scatter_sums
from curvext._engine.run.stages import SourcePass, Stages, plain_stages

# From the innermost out. Without `unscale` and `scatter_sums` results would differ. The others save time or memory.
PLUGINS = defer_for_hook, reuse_gradient, scatter_sums, group_layers, closed_form_head, unscale


def stages_of(this: SourcePass) -> Stages:
    stages = plain_stages(this)
    for plugin in PLUGINS:
        stages = plugin(stages, this)
    return stages
