import random
from collections import Counter

import pytest

from stubd.base.errors import ServingError
from stubd.ensembles.flow import Flow
from stubd.ensembles.graph import Graph, Step
from tests.support.scheduling import lines_run


def step(index, reads, writes):
    return Step(
        index, f"m{index}", "", {name: name for name in reads}, {name: name for name in writes}
    )


def tensor(name, text):
    return name, "UINT8", (len(text),), memoryview(bytearray(text.encode()))


def consume(given):
    """Reads a tensor and then spoils it, as a model that works in place does."""
    text = bytes(given[3]).decode()
    given[3][:] = b"!" * len(text)
    return text


def flow_of(graph, outputs, copies=None):
    def copy(data):
        if copies is not None:
            copies.append(data)
        return memoryview(bytearray(data))

    return Flow(graph.plan(outputs, everything=False), copy)


@pytest.mark.parametrize("seed", range(150))
def test_a_random_graph_gives_what_plain_evaluation_gives(seed):
    rng, steps, names = random.Random(seed), [], ["x", "y"]
    streaming = rng.randrange(12)  # the index of the decoupled step, if there is one
    for index in range(rng.randint(1, 8)):
        steps.append(step(index, rng.sample(names, rng.randint(1, 2)), [f"a{index}", f"b{index}"]))
        names += steps[-1].outputs
    outputs = rng.sample(names[2:], 2)
    writers = {name: each for each in steps for name in each.outputs}

    def evaluate(name, turn):
        if name not in writers:
            return name
        inputs = ",".join(evaluate(each, turn) for each in writers[name].inputs)
        return f"{name}({inputs}){turn if writers[name].index == streaming else ''}"

    def sources(name):
        return (
            {writers[name]}.union(*map(sources, writers[name].inputs)) if name in writers else set()
        )

    flow = flow_of(Graph(rng.sample(steps, len(steps)), ["x", "y"], {streaming}), outputs)
    pending, responses, runs = [], [], Counter()

    def launch(work):
        for frame, each, inputs in work:
            runs[each.index] += 1
            read = ",".join(map(consume, inputs))
            pending.append((frame, each, read, ["0", "1", "2"] if each.streams else [""]))

    launch(flow.begin([tensor("x", "x"), tensor("y", "y")], ["x", "y"]))
    while pending:
        assert not flow.is_over
        frame, each, read, turns = entry = pending.pop(rng.randrange(len(pending)))
        turn = turns.pop(0)
        if turns:
            pending.append(entry)
        made = [tensor(name, f"{name}({read}){turn}") for name in each.outputs]
        launch(flow.receive(frame, each, made, final=not turns))
        responses += [list(map(consume, response)) for response in flow.take_responses()]

    needed = {each.index for name in outputs for each in sources(name)}
    turns = range(3 if streaming in needed else 1)
    assert responses == [[evaluate(name, turn) for name in outputs] for turn in turns]
    assert set(runs) == needed
    assert set(runs.values()) <= {1, len(turns)}
    assert flow.is_over
    assert not any(flow.buffered.values())


@pytest.mark.parametrize(("readers", "copied"), [(1, 0), (3, 2)])
def test_a_tensor_is_copied_for_all_its_readers_but_the_last(readers, copied):
    steps, copies = [step(n, ["x"], [f"a{n}"]) for n in range(readers)], []
    flow = flow_of(Graph(steps, ["x"]), [f"a{n}" for n in range(readers)], copies)
    assert len(flow.begin([tensor("x", "x")], ["x"])) == readers
    assert len(copies) == copied


def test_a_final_flag_by_itself_leaves_a_plain_steps_outputs_as_they_were():
    flow = flow_of(Graph([step(0, ["x"], ["a"])], ["x"]), ["a"])
    ((frame, only, _),) = flow.begin([tensor("x", "x")], ["x"])
    flow.receive(frame, only, [tensor("a", "made")], final=False)
    flow.receive(frame, only, None, final=True)
    assert [list(map(consume, each)) for each in flow.take_responses()] == [["made"]]


def test_two_streams_cannot_be_joined():
    steps = [step(0, ["x"], ["a"]), step(1, ["x"], ["b"]), step(2, ["a", "b"], ["c"])]
    with pytest.raises(ServingError, match=r"step 2 \(model 'm2'\) .* different decoupled models"):
        Graph(steps, ["x"], {0, 1})


def test_the_work_is_linear_in_the_length_of_a_stream():
    def work(count):
        flow = flow_of(Graph([step(0, ["x"], ["a"]), step(1, ["a"], ["b"])], ["x"], {0}), ["b"])
        ((root, source, _),) = flow.begin([tensor("x", "x")], ["x"])
        waiting = [flow.receive(root, source, [tensor("a", "a")], False) for _ in range(count)]
        responses = []
        for ((frame, each, _),) in reversed(waiting):
            flow.receive(frame, each, [tensor("b", "b")], True)
            responses += flow.take_responses()
        assert len(responses) == count

    assert lines_run(lambda: work(800)) < 4.2 * lines_run(lambda: work(200))
