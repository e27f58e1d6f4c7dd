"""From the config as given to the one that runs on an open backend."""

from servetune.tuner.backends.base import Backend
from servetune.tuner.config.given import GivenConfig
from servetune.tuner.config.schema import Config
from servetune.tuner.trials.trial import Checkpoint


def settled_on(backend: Backend, given: GivenConfig, loads_model: bool = True) -> Config:
    """The one place where `auto` takes the values that a job runs with, and a hub id its commit."""
    model, draft = given.provisional.model, given.provisional.draft
    checkpoint = backend.checkpoint(model) if loads_model else Checkpoint()
    config = given.settled(backend.environment.device_type, checkpoint.stored_as)
    head_commit = backend.head_commit(draft) if loads_model and draft.path else None
    commits = {"model.revision": checkpoint.commit, "draft.revision": head_commit}
    return config.changed({key: commit for key, commit in commits.items() if commit})
