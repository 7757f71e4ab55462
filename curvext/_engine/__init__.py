"""All that is private. Code outside this folder uses these names, and no others."""

from curvext._engine.base.arguments import (
    chosen_samples,
    fraction,
    non_negative_number,
    picked,
    positive_integer,
    positive_number,
    relative_tolerance,
    sample_indices,
)
from curvext._engine.base.cache import Cache
from curvext._engine.base.errors import AssumptionWarning, InputError, SlowPathWarning, UnsupportedError, warn
from curvext._engine.base.parameter_set import NONE, ParameterSet
from curvext._engine.base.parameters import biases_of, trainable
from curvext._engine.base.placement import Scattered, ShardedPlacement, placement_of
from curvext._engine.base.ranks import Group, gather, replica, sum_over_ranks, whole
from curvext._engine.base.table import table
from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.callers import is_inside_compiled_call, running_function
from curvext._engine.base.torch.checkpoints import KeepRecomputed, is_checkpointing
from curvext._engine.base.torch.functions import is_written_in_python
from curvext._engine.base.torch.kinds import OURS
from curvext._engine.base.torch.modes import unintercepted
from curvext._engine.base.torch.modules import (
    BatchNorm,
    Dropout,
    buffer_table,
    has_gradient_hooks,
    modules_of,
    parameter_table,
    parameters_in,
    without_wrappers,
)
from curvext._engine.base.torch.nodes import Node, next_sequence_number, output_shape, saved, sequence_number
from curvext._engine.base.torch.optimizers import dismiss_scaler, invite_scaler
from curvext._engine.base.torch.sharding import group_of, is_distributed, is_sharded
from curvext._engine.base.torch.state import (
    is_inside_function,
    is_tracing,
    is_transforming,
    never_compiled,
    outside_inference,
    without_autocast,
    without_compiler,
)
from curvext._engine.base.torch.tensors import (
    as_real,
    at_least_float32,
    keystr,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_map_only,
    version_of,
    wide,
)
from curvext._engine.base.torch.wrappers import is_persistent, part_table, uncompiled
from curvext._engine.curvature import products
from curvext._engine.curvature.chain import Link, find_chain
from curvext._engine.curvature.hessian import LocalHessian
from curvext._engine.curvature.jacobian import JacobianProducts, pull_back
from curvext._engine.curvature.kfra import Descent
from curvext._engine.curvature.objective import Objective, require_predictions, seed_columns
from curvext._engine.curvature.products import (
    Product,
    batched,
    edges_of,
    ggn_product,
    hessian_product,
    require_second_derivatives,
    steps_to,
)
from curvext._engine.curvature.residual import NonlinearOps, ResidualRoots, residual_diagonal
from curvext._engine.curvature.sources import GRADIENT, ExactRoot, OneHotColumns, Source
from curvext._engine.curvature.sqrt import Columns
from curvext._engine.drivers.compile.step import compile_step
from curvext._engine.drivers.compile.variants import Calls, Compiled, Outcome
from curvext._engine.drivers.datasets.accumulate import accumulate
from curvext._engine.drivers.datasets.batch import Batch, evaluation_mode, scratch_buffers
from curvext._engine.drivers.datasets.feeding import feed_data, feeding
from curvext._engine.drivers.datasets.passes import Data, EmptyData, Forward
from curvext._engine.drivers.datasets.terms import Divisor, count_of, read_terms
from curvext._engine.drivers.datasets.weights import LossReduction
from curvext._engine.forms.base import Dense, Form, Lazy
from curvext._engine.forms.convolution import Convolution
from curvext._engine.forms.factored import Factored
from curvext._engine.forms.indexed import Indexed
from curvext._engine.forms.joined import Joined
from curvext._engine.forms.kernels.matmul import matmul, on_tensor_cores, product
from curvext._engine.forms.kernels.memory import Scratch, available_bytes, chunk_size, clone, spans
from curvext._engine.forms.kernels.moment import Moment
from curvext._engine.forms.kernels.squares import squared_lengths, squares
from curvext._engine.forms.outer import Outer
from curvext._engine.forms.reductions.accumulator import Accumulator, ColumnRange, Reduction
from curvext._engine.forms.reductions.custom import Block, Outers, called, joined
from curvext._engine.forms.reductions.factors import FactorList, Factors, FactorSetting
from curvext._engine.forms.reductions.input_factor import (
    MAX_DIM,
    FactorOptions,
    InputFactor,
    SharedMoments,
    add_sums,
    position_sums,
)
from curvext._engine.forms.reductions.kernel import Kernel
from curvext._engine.forms.reductions.statistics import Dots, Norms, SampleSquares, Squares, Stack, Total
from curvext._engine.forms.reductions.variance import Powers, VarianceReduction
from curvext._engine.graph.calls import Cotangents, call_node
from curvext._engine.graph.guards import GuardRecorder
from curvext._engine.graph.head import linear_cross_entropy
from curvext._engine.graph.ops import Edge, LiveOp, Op, below, reach_of
from curvext._engine.graph.second_order import (
    NoSecondDerivative,
    differentiable_gradients,
    exact_second_derivatives,
    require_twice_differentiable,
    vector_jacobian_product,
)
from curvext._engine.graph.sweep import add_into, sweep, vjp
from curvext._engine.hooks import afresh, disable, extend, extended, samples, unextend
from curvext._engine.plan.audit import audit
from curvext._engine.plan.collector import Collector
from curvext._engine.plan.cut import Cut
from curvext._engine.plan.explanation import assumption_lines, explain, warn_of_assumptions
from curvext._engine.plan.losses import each_loss_reads_one_sample
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.plan.padding import Padding
from curvext._engine.plan.plan import Plan
from curvext._engine.plan.reading import STATE_THEM, read_evidence
from curvext._engine.plan.reuse import make_plan
from curvext._engine.plan.rules.user import register_rule
from curvext._engine.run.budget import ALWAYS_FITS
from curvext._engine.run.clipping import clipped_sum
from curvext._engine.run.context import backpack, compute, extract, require_extensions, require_scaler, scale_of
from curvext._engine.run.extension import Extension
from curvext._engine.run.factor_sums import FactorSum
from curvext._engine.run.merging import Adder, Merger, Parameters
from curvext._engine.run.run import Reader, Run
from curvext._engine.run.states import States
from curvext._engine.samples.codes import noise
from curvext._engine.samples.flow import flow
from curvext._engine.samples.follow import follow
from curvext._engine.samples.owners import Owners, along, everything
from curvext._engine.samples.record.inputs import tensors_in
from curvext._engine.samples.record.marks import MARK, watch_always
from curvext._engine.samples.record.notes import Call
from curvext._engine.samples.record.recorder import Recorder
from curvext._engine.samples.tape import Confidence, Input, Trace, substituted

__all__ = [
    "ALWAYS_FITS",
    "GRADIENT",
    "MARK",
    "MAX_DIM",
    "NONE",
    "OURS",
    "STATE_THEM",
    "Accumulator",
    "Adder",
    "AssumptionWarning",
    "Batch",
    "BatchNorm",
    "Block",
    "Cache",
    "Call",
    "Calls",
    "Collector",
    "ColumnRange",
    "Columns",
    "Compiled",
    "Confidence",
    "Convolution",
    "Cotangents",
    "Cut",
    "Data",
    "Dense",
    "Descent",
    "Divisor",
    "Dots",
    "Dropout",
    "Edge",
    "EmptyData",
    "ExactRoot",
    "Extension",
    "FactorList",
    "FactorOptions",
    "FactorSetting",
    "FactorSum",
    "Factored",
    "Factors",
    "Form",
    "Forward",
    "Group",
    "GuardRecorder",
    "Indexed",
    "Input",
    "InputError",
    "InputFactor",
    "JacobianProducts",
    "Joined",
    "KeepRecomputed",
    "Kernel",
    "Lazy",
    "Link",
    "LiveOp",
    "LocalHessian",
    "LossReduction",
    "Merger",
    "ModelGraph",
    "Moment",
    "NoSecondDerivative",
    "Node",
    "NonlinearOps",
    "Norms",
    "Objective",
    "OneHotColumns",
    "Op",
    "Outcome",
    "Outer",
    "Outers",
    "Owners",
    "Padding",
    "ParameterSet",
    "Parameters",
    "Plan",
    "Powers",
    "Product",
    "Reader",
    "Recorder",
    "Reduction",
    "ResidualRoots",
    "Run",
    "SampleSquares",
    "Scattered",
    "Scratch",
    "ShardedPlacement",
    "SharedMoments",
    "SlowPathWarning",
    "Source",
    "Squares",
    "Stack",
    "States",
    "Total",
    "Trace",
    "UnsupportedError",
    "VarianceReduction",
    "accumulate",
    "add_into",
    "add_sums",
    "afresh",
    "along",
    "as_real",
    "assumption_lines",
    "at_least_float32",
    "audit",
    "available_bytes",
    "backpack",
    "batched",
    "below",
    "biases_of",
    "buffer_table",
    "call_node",
    "called",
    "chosen_samples",
    "chunk_size",
    "clipped_sum",
    "clone",
    "compile_step",
    "compute",
    "count_of",
    "differentiable_gradients",
    "disable",
    "dismiss_scaler",
    "each_loss_reads_one_sample",
    "edges_of",
    "evaluation_mode",
    "everything",
    "exact_second_derivatives",
    "explain",
    "extend",
    "extended",
    "extract",
    "feed_data",
    "feeding",
    "find_chain",
    "flow",
    "follow",
    "fraction",
    "gather",
    "ggn_product",
    "group_of",
    "has_gradient_hooks",
    "hessian_product",
    "invite_scaler",
    "is_checkpointing",
    "is_distributed",
    "is_inside_compiled_call",
    "is_inside_function",
    "is_persistent",
    "is_sharded",
    "is_tracing",
    "is_transforming",
    "is_written_in_python",
    "joined",
    "keystr",
    "kinds",
    "linear_cross_entropy",
    "make_plan",
    "matmul",
    "modules_of",
    "never_compiled",
    "next_sequence_number",
    "noise",
    "non_negative_number",
    "on_tensor_cores",
    "output_shape",
    "outside_inference",
    "parameter_table",
    "parameters_in",
    "part_table",
    "picked",
    "placement_of",
    "position_sums",
    "positive_integer",
    "positive_number",
    "product",
    "products",
    "pull_back",
    "reach_of",
    "read_evidence",
    "read_terms",
    "register_rule",
    "relative_tolerance",
    "replica",
    "require_extensions",
    "require_predictions",
    "require_scaler",
    "require_second_derivatives",
    "require_twice_differentiable",
    "residual_diagonal",
    "running_function",
    "sample_indices",
    "samples",
    "saved",
    "scale_of",
    "scratch_buffers",
    "seed_columns",
    "sequence_number",
    "spans",
    "squared_lengths",
    "squares",
    "steps_to",
    "substituted",
    "sum_over_ranks",
    "sweep",
    "table",
    "tensors_in",
    "trainable",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "uncompiled",
    "unextend",
    "unintercepted",
    "vector_jacobian_product",
    "version_of",
    "vjp",
    "warn",
    "warn_of_assumptions",
    "watch_always",
    "whole",
    "wide",
    "without_autocast",
    "without_compiler",
    "without_wrappers",
]
