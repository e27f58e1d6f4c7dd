"""Optuna's own tables, which lie beside ours."""

from typing import Any

import optuna

optuna.logging.set_verbosity(optuna.logging.ERROR)


class OptunaStorage:
    def __init__(self, url: str, engine_options: dict[str, Any] | None = None) -> None:
        self.storage = optuna.storages.RDBStorage(url, engine_kwargs=dict(engine_options or {}))

    def has_study(self, name: str) -> bool:
        try:
            self.storage.get_study_id_from_name(name)
        except KeyError:
            return False
        return True

    def close(self) -> None:
        self.storage.remove_session()
        self.storage.engine.dispose()
