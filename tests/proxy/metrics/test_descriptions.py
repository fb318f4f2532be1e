from tests.support.models import model, write_models
from tests.support.scraping import page
from tests.support.waiting import wait_until

TWO_FAMILIES = """
class TritonPythonModel:
    def initialize(self, args):
        first = pb_utils.MetricFamily("seen", "{}", pb_utils.MetricFamily.COUNTER)
        self.family = pb_utils.MetricFamily("seen", "second", pb_utils.MetricFamily.COUNTER)
        self.seen = self.family.Metric()
        del first
"""


def test_a_family_keeps_its_first_description_until_a_reload_changes_it(serve):
    flags = "--model-control-mode=explicit", "--load-model=m"
    server = serve({"m": model(TWO_FAMILIES.format("first"))}, *flags)
    assert "# HELP seen first\n" in page(server)
    write_models(server.repository, {"m": model(TWO_FAMILIES.format("edited"))})
    server.post("/v2/repository/models/m/load").raise_for_status()
    wait_until(lambda: "# HELP seen edited\n" in page(server), "the new description")
