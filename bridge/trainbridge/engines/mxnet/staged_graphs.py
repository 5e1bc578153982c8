"""Running a hybridized block's own graph in stages, so that a few of its operators show.

Those are the last ones, which make a loss's terms, and a BatchNorm that must meet its peers. The
rest stays compiled. Audits run the same graph, which need not do what the block's code now would.
"""

import ast
import json
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import mxnet as mx
from mxnet.gluon import HybridBlock
from mxnet.ndarray import register

from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.mxnet import stillness, sync_layers, term_tape
from trainbridge.engines.mxnet.runtime import Node, handle_of

_Entry = tuple[int, int]  # A node, and one of its outputs.
_Stage = tuple[Callable[..., Any], Sequence[_Entry], Sequence[_Entry]]  # With what goes in and out.
# Of running an operator. Frozen layers are compiled apart, to show that they have no gradient.
_WAYS = _SHOWN, _COMPILED, _FROZEN = range(3)
_call_cached_op = HybridBlock._call_cached_op
# By block: the graph, and what stands in for its CachedOp for each purpose.
_stand_ins = WeakKeyDictionary[Any, tuple[Any, dict[Hashable, Any]]]()


def install() -> None:
    HybridBlock._call_cached_op = _call_in_stages


def _call_in_stages(block: Any, *arguments: Any) -> Any:
    with_terms, norms = term_tape.is_following(), sync_layers.norms_to_show(block)
    if not ((still := stillness.this_thread.stillness) or with_terms or norms):
        return _call_cached_op(block, *arguments)
    if block._cached_op is None:
        with term_tape.following(None):
            block._build_cache(*arguments)
    if _stand_ins.get(block, (None, {}))[0] is not block._cached_graph:
        _stand_ins[block] = block._cached_graph, {}
    trains = (p.grad_req != "null" for is_input, p in block._cached_op_args if not is_input)
    purpose = still and still.sets_norms_aside, with_terms and tuple(trains), *norms.values()
    if purpose not in (known := _stand_ins[block][1]):
        known[purpose] = _stand_in_for(block, with_terms, norms, still)
    twin = SimpleNamespace(**vars(block) | {"_cached_op": known[purpose], "_callback": None})
    return _call_cached_op(twin, *arguments)


def _stand_in_for(
    block: Any, with_terms: bool, norms: Mapping[Any, str], still: stillness.Stillness | None
) -> Any:
    graph = json.loads(block._cached_graph[1].tojson(remove_amp_cast=False))
    nodes, pairs = graph["nodes"], zip(graph["arg_nodes"], block._cached_op_args, strict=True)
    weights = {i: parameter for i, (is_input, parameter) in pairs if not is_input}
    meetings = {
        i: norms[weights[j]]
        for i, node in enumerate(nodes)
        for j, *_ in node["inputs"]
        if weights.get(j) in norms and "BatchNorm" in node["op"]
    }
    heads = [i for i, *_ in graph["heads"]] if with_terms else []
    followed, frozen = term_tape.nodes_to_follow(nodes, heads, weights)
    shown = followed | meetings.keys() | (still.edit(nodes) if still else set())
    operators = {i: node for i, node in enumerate(nodes) if node["op"] != "null"}
    # Backward moves a shared layer's statistics in an order that any stage would change. But an
    # array that is made from nothing, such as a first state, may need a stage to give its shape.
    if len({*meetings.values()}) < len(meetings) and all(x["inputs"] for x in operators.values()):
        shown |= {i for i, node in operators.items() if "subgraphs" not in node}
    if not (shown or still or (frozen and len(heads) > 1)):
        return block._cached_op
    ways = dict.fromkeys(frozen, _FROZEN) | dict.fromkeys(shown, _SHOWN)
    flags = [] if still else block._flags  # An audit is to keep no memory.
    return _StagedGraph(graph, weights, ways, meetings, flags, block._cached_op.is_np_sym)


class _StagedGraph:
    def __init__(
        self,
        graph: dict[str, Any],
        weights: Container[int],
        ways: Mapping[int, int],
        meetings: Mapping[int, str],
        flags: Sequence[tuple[str, Any]],
        is_numpy: bool,
    ) -> None:
        self._graph, self._nodes, self._weights = graph, graph["nodes"], weights
        self._meetings, self._flags, self._is_numpy = meetings, flags, is_numpy
        self._inputs = [(i, 0) for i in graph["arg_nodes"]]
        self._heads = [(i, output) for i, output, _ in graph["heads"]]
        # A count of labels goes first, so that reading it need not wait for the layers.
        early = dict.fromkeys(graph["arg_nodes"])
        for i in sorted(i for i, way in ways.items() if way == _SHOWN):
            if all(j in early for j, *_ in self._nodes[i]["inputs"]):
                early[i] = None
        self._stages = [self._alone(i) for i in early if self._nodes[i]["op"] != "null"]
        for depth, members in sorted(self._by_depth(ways, early).items(), reverse=True):
            is_shown = depth % len(_WAYS) == _SHOWN
            self._stages += map(self._alone, members) if is_shown else [self._compiled(members)]

    def __call__(self, *arrays: Tensor) -> list[Tensor]:
        values = dict(zip(self._inputs, arrays, strict=True))
        for run, inputs, outputs in self._stages:
            results = run(*(values[entry] for entry in inputs))
            results = results if isinstance(results, list) else [results]
            values.update(zip(outputs, results, strict=False))
        return [values[entry] for entry in self._heads]

    def _by_depth(self, ways: Mapping[int, int], early: Container[int]) -> dict[int, list[int]]:
        """The ways take turns. Each operator runs late, since its users may give its shape."""
        depths = defaultdict[int, int](int)
        members = defaultdict[int, list[int]](list)
        for i, node in reversed([*enumerate(self._nodes)]):
            depth = depths[i] + (ways.get(i, _COMPILED) - depths[i]) % len(_WAYS)
            depths.update((j, max(depths[j], depth)) for j, *_ in node["inputs"])
            if i not in early:
                members[depth].append(i)
        return {depth: each[::-1] for depth, each in members.items()}

    def _alone(self, i: int) -> _Stage:
        node, (start, end) = self._nodes[i], self._graph["node_row_ptr"][i : i + 2]
        options = {k: _parsed(x) for k, x in node.get("attrs", {}).items() if k[:2] != "__"}
        if i in self._meetings:
            run = partial(sync_layers.normalise, self._meetings[i], options, "ReLU" in node["op"])
        else:
            run = partial(_invoke, handle_of(node["op"]), options, self._is_numpy)
        return run, _entries([node]), [(i, output) for output in range(end - start)]

    def _compiled(self, members: Sequence[int]) -> _Stage:
        own = set(members)
        outer = [e for e in _entries([self._nodes[i] for i in members]) if e[0] not in own]
        used = _entries([node for i, node in enumerate(self._nodes) if i not in own]) + self._heads
        outputs = [entry for entry in dict.fromkeys(used) if entry[0] in own]
        variables = {entry: at for at, entry in enumerate(dict.fromkeys(outer))}
        places = {i: at for at, i in enumerate(members, len(variables))}

        def moved(i: int, output: int, version: int = 0) -> list[int]:
            return [places[i], output, version] if i in own else [variables[i, output], 0, version]

        nodes = [{"op": "null", "name": str(at), "inputs": []} for at in variables.values()]
        for node in (self._nodes[i] for i in members):
            nodes.append(node | {"inputs": [moved(*entry) for entry in node["inputs"]]})
        part = {"nodes": nodes, "heads": [moved(*entry) for entry in outputs]}
        rest = {"arg_nodes": [*variables.values()], "attrs": self._graph["attrs"]}
        symbol = mx.sym.load_json(json.dumps(part | rest))
        entries = [*variables]
        inputs = [entries[int(name)] for name in symbol.list_inputs()]
        indices = [
            (name, [at for at, (i, _) in enumerate(inputs) if (i in self._weights) == are_weights])
            for name, are_weights in (("data_indices", False), ("param_indices", True))
        ]
        symbol = symbol.as_np_ndarray() if self._is_numpy else symbol
        return mx.nd.CachedOp(symbol, [*indices, *self._flags]), inputs, outputs


def _entries(nodes: Sequence[Node]) -> list[_Entry]:
    return [(i, output) for node in nodes for i, output, _ in node["inputs"]]


def _invoke(handle: int | None, options: dict[str, Any], is_numpy: bool, *arrays: Tensor) -> Any:
    options = options if arrays else options | {"ctx": mx.current_context()}
    keys, values = [*options], [*options.values()]
    return register._imperative_invoke(handle, arrays, keys, values, None, is_numpy, False)


def _parsed(option: str) -> Any:
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(option)
    return option
