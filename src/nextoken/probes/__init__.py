"""Interpretability: traces, patches, the logit lens and logit attribution. Each is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nextoken.probes.attribution import Attribution as Attribution
    from nextoken.probes.attribution import MeanAttribution as MeanAttribution
    from nextoken.probes.attribution import attribute as attribute
    from nextoken.probes.comparison import Comparison as Comparison
    from nextoken.probes.comparison import compare_runs as compare_runs
    from nextoken.probes.gradient_weights import WeightGradients as WeightGradients
    from nextoken.probes.gradient_weights import take_weight_gradients as take_weight_gradients
    from nextoken.probes.gradients import take_gradients as take_gradients
    from nextoken.probes.lens import Lens as Lens
    from nextoken.probes.lens import apply_lens as apply_lens
    from nextoken.probes.means import mean_of as mean_of
    from nextoken.probes.neighbours import Neighbours as Neighbours
    from nextoken.probes.neighbours import Similarity as Similarity
    from nextoken.probes.neighbours import find_neighbours as find_neighbours
    from nextoken.probes.neighbours import measure_similarity as measure_similarity
    from nextoken.probes.patching import Indices as Indices
    from nextoken.probes.patching import combine as combine
    from nextoken.probes.patching import copy_from as copy_from
    from nextoken.probes.patching import steer as steer
    from nextoken.probes.patching import zero_head as zero_head
    from nextoken.probes.paths import Receivers as Receivers
    from nextoken.probes.paths import patch_paths as patch_paths
    from nextoken.probes.saliency import Saliency as Saliency
    from nextoken.probes.saliency import integrate_gradients as integrate_gradients
    from nextoken.probes.shards import load_traces as load_traces
    from nextoken.probes.sweep import Sweep as Sweep
    from nextoken.probes.sweep import run_sweep as run_sweep
    from nextoken.probes.trace import Trace as Trace
    from nextoken.probes.trace import load_trace as load_trace
    from nextoken.probes.tracing import take_trace as take_trace
    from nextoken.probes.tracing import take_traces as take_traces
    from nextoken.probes.weight_view import WeightView as WeightView
else:
    _NAMES = {
        "attribution": ("MeanAttribution", "Attribution", "attribute"),
        "comparison": ("Comparison", "compare_runs"),
        "gradient_weights": ("WeightGradients", "take_weight_gradients"),
        "gradients": ("take_gradients",),
        "saliency": ("Saliency", "integrate_gradients"),
        "patching": ("Indices", "combine", "copy_from", "steer", "zero_head"),
        "lens": ("Lens", "apply_lens"),
        "neighbours": ("Neighbours", "Similarity", "find_neighbours", "measure_similarity"),
        "paths": ("Receivers", "patch_paths"),
        "means": ("mean_of",),
        "shards": ("load_traces",),
        "sweep": ("Sweep", "run_sweep"),
        "trace": ("Trace", "load_trace"),
        "tracing": ("take_traces", "take_trace"),
        "weight_view": ("WeightView",),
    }

    def __getattr__(name):
        for module, names in _NAMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
