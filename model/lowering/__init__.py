"""Lowers a torch model to a plan, by running its own forward methods on symbolic tensors."""

import copy
from functools import partial
from typing import Any

import torch

from ccformer.model.base import Events, Query, RankingModel
from ccformer.model.lowering.folding import fold_attentions
from ccformer.model.lowering.fusion import fuse_operators
from ccformer.model.lowering.rules import FUNCTION_RULES, MODULE_RULES
from ccformer.model.lowering.symbols import Embeddings, LoweringError, Mask, Symbol, Tracer
from ccformer.runtime.plan.graph import InputSizes, Plan
from ccformer.runtime.plan.operators import Elementwise

__all__ = ["LoweringError", "lower_model"]


@torch.no_grad()
def lower_model(model: RankingModel) -> Plan:
    """Raise LoweringError if the model uses an operation that no rule covers."""
    config, model = model.config, copy.deepcopy(model).cpu().eval()
    for module in model.modules():
        if rule := MODULE_RULES.get(type(module)):
            module.forward = partial(rule, module)
    sizes = InputSizes(
        max_length=config.history,
        table_width=config.width,
        item_columns=config.item_slots,
        user_columns=config.user_slots,
        context_columns=config.context_slots,
        action_count=config.actions,
        counter_count=config.counter_count,
    )
    tracer = Tracer(sizes, FUNCTION_RULES)
    inputs: dict[str, Any] = {name: Symbol(tracer, name) for name in tracer.types}
    tables: list[Any] = [Embeddings(inputs[x]) for x in ("items", "user", "candidates", "context")]
    mask: Any = Mask(tracer)
    try:
        events = Events(tables[0].sum(2), inputs["actions"], inputs["gaps"], inputs["ages"], mask)
        history = model.encode_history(events)
        tracer.begin_scoring()
        query = Query._make([*tables[1:], inputs["ages"], mask, inputs["counters"]])
        logits: Any = model.score_candidates(query, history)
        tracer.emit(Elementwise(function="sigmoid"), [logits])
        plan = fold_attentions(fuse_operators(tracer.build_plan()))
        plan.validate()
    except (AttributeError, TypeError, ValueError) as error:  # How a symbol rejects an operation.
        raise LoweringError(f"{config.model} cannot be lowered to a plan: {error}") from error
    return plan
