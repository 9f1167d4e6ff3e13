import os

from appliance.models.plan import Plan
from appliance.models.pulled import PulledModels, receipt_in
from appliance.models.volume import scan


def begun(pulled, tag, repository="o/r"):
    plan = Plan(repository, "commit", tag, {})
    file = pulled.workspace(plan) / "files" / "m.gguf"
    file.parent.mkdir(parents=True)
    file.touch()
    return plan, file


def test_a_name_stands_for_the_model_that_was_last_pulled_by_it(tmp_path):
    pulled, plans = PulledModels(tmp_path), []
    for tag, name in (("q8_0", "o/r"), ("q4_k_m", "O/R")):
        plan, file = begun(pulled, tag)
        pulled.publish(plan, file)
        pulled.give_names(plan, [name, f"o/r:{tag}"])
        plans.append(plan)
    aliases = [receipt_in(pulled.folder(plan)).aliases for plan in plans]
    assert aliases == [("o/r:q8_0",), ("O/R", "o/r:q4_k_m")]


def test_only_a_pull_that_was_given_up_long_ago_loses_its_files(tmp_path):
    pulled = PulledModels(tmp_path)
    (_, old), (resumed, in_use) = begun(pulled, "old"), begun(pulled, "resumed")
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, 0))
    _, recent = begun(pulled, "recent")
    pulled.drop_abandoned({resumed.key})
    assert [file.exists() for file in (old, in_use, recent)] == [False, True, True]


def test_a_model_answers_to_its_repositorys_name_without_gguf(tmp_path):
    pulled = PulledModels(tmp_path)
    pulled.publish(*begun(pulled, "q8_0", "o/Tiny-GGUF"))
    (found,) = scan(tmp_path, [])
    assert found.names == ("tiny-gguf:q8_0", "tiny-gguf", "tiny:q8_0", "tiny")
