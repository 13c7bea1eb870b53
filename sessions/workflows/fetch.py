"""Downloads a plan's weights."""

from collections.abc import Iterator

from labrig.sessions.pipeline.models import ModelCache
from labrig.sessions.plan.components import PlanComponents
from labrig.sessions.plan.model import Plan
from labrig.victims.names import parse_victim_name


def fetch_weights(plan: Plan) -> Iterator[str]:
    """Load each model in turn, which puts it in the Hugging Face cache, and yield its name."""
    components = PlanComponents(plan)
    # A local model may turn out to have no usable gradients, and the bench then needs the substitutes too.
    has_local_model = not all(parse_victim_name(name).is_published for name in components.get_attacked_names())
    may_fall_back = plan.gradients in ("transfer", "queries") or (plan.gradients == "auto" and has_local_model)
    for name in dict.fromkeys([*components.victim_names, *(plan.substitutes if may_fall_back else ())]):
        ModelCache("cpu").get_victim(name)
        yield name
    for key, model in components.auxiliary_models.items():
        ModelCache("cpu").get_auxiliary_models({key: model})
        yield model.name
