"""Cut a spec down to a rehearsal: a few steps that fit the site's debug queue."""

from typing import Any

from batchyard.hpc_tech.placement import candidate_queues
from batchyard.spec.durations import to_seconds, to_text
from batchyard.spec.section import Section
from batchyard.spec.spec import Spec

_STEPS = 5
_TIME = "20m"


def _with(section: Section, **changes: Any) -> Any:
    return section.model_copy(update=changes)


def rehearsal_of(spec: Spec) -> Spec:
    """Return a short spec that saves a checkpoint.

    Its model, lengths and micro-batch stay, for the same peak memory.
    """
    cluster, resources, trainer = spec.cluster, spec.resources, spec.trainer
    if any(queue.debug for queue in cluster.queues):
        cluster = _with(cluster, partition=None, qos=None)
    queues = candidate_queues(cluster, debug=True)
    nodes = min(resources.nodes, max((queue.max_nodes or resources.nodes for queue in queues), default=resources.nodes))
    batch = max(1, trainer.global_batch_size * nodes // resources.nodes)
    seconds = min(map(to_seconds, filter(None, (_TIME, resources.time, *(queue.max_time for queue in queues)))))
    examples = spec.generation.batch_size * 2 if spec.action.ignores("trainer") else max(batch * _STEPS * 2, 256)
    trainer = _with(trainer, max_steps=spec.first_step + _STEPS, max_tokens=None)
    return _with(
        spec,
        cluster=cluster,
        resources=_with(resources, nodes=nodes, time=to_text(seconds)),
        trainer=_with(trainer, global_batch_size=batch, warmup_steps=0, save_strategy="steps"),
        data=_with(spec.data, max_examples=min(examples, spec.data.max_examples or examples)),
        recovery=_with(spec.recovery, max_requeues=0, max_retries=0),
    )
