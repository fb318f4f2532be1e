"""What the gateway gives its callers could cross to another process."""

import asyncio
import pickle

from stubd.base.settings import Settings
from stubd.server.core import Core
from tests.support.models import write_models
from tests.support.scheduling import adding, ensemble

QUESTIONS = [
    ("index",),
    ("metrics",),
    ("server_metadata",),
    ("log_settings", {}),
    ("trace_settings", "", {}),
    *((word, "e", "") for word in ("model_config", "model_metadata", "statistics")),
    *(("wait_for_model", name, "") for name in ("m", "e")),
]


def test_descriptions_and_control_answers_hold_no_live_object(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_SCRATCH", str(tmp_path))
    write_models(tmp_path, {"m": adding(1), "e": ensemble("m IN OUT")})

    async def ask_everything():
        core = Core(Settings(model_repository=[tmp_path]))
        try:
            assert await core.repository.start()
            answers = [await core.gateway.control(*question) for question in QUESTIONS]
            return pickle.dumps([*answers, core.gateway.describe("m")])
        finally:
            await core.repository.stop()
            core.close()

    *_, info = pickle.loads(asyncio.run(ask_everything()))
    assert (info.name, info.version, list(info.signature.inputs)) == ("m", 1, ["IN"])
