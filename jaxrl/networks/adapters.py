"""The contract for a torso from any library, and the adapters to it. linen modules need none."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxrl.core.spaces import PyTree
from jaxrl.errors import InputError
from jaxrl.networks.torsos import flatten


@dataclasses.dataclass(frozen=True)
class Network:
    """A torso as two pure functions over a batch of inputs.

    Attributes:
        init: `(key, inputs) -> (weights, variables)`. Gradients train the weights alone.
        apply: `(weights, variables, inputs, key, training) -> (features, variables)`. `training` is
            a plain bool. The variables that it returns are kept only if that is true.
    """

    init: Callable[[jax.Array, PyTree], tuple[PyTree, PyTree]]
    apply: Callable[[PyTree, PyTree, PyTree, jax.Array, bool], tuple[PyTree, PyTree]]


def as_module(network: Any) -> nn.Module:
    """A linen module for whatever a config takes as a network."""
    if isinstance(network, nn.Module):
        return network
    return _Adapted(network if isinstance(network, Network) else _from_nnx(network))


def check_network(name: str, network: Any) -> None:
    """Refuse what `as_module` could not use."""
    is_class = isinstance(network, type) and issubclass(network, nn.Module)
    builds = inspect.isroutine(network) or isinstance(network, functools.partial | type)
    if not (
        network is None or isinstance(network, nn.Module | Network) or (builds and not is_class)
    ):
        raise InputError(
            f"{name} must be a flax network, such as jaxrl.MLP(), not {str(network)[:80]!r}. "
            "For NNX give lambda rngs: MyModule(rngs), and for equinox from_equinox(MyModule)."
        )


def from_equinox(build: Callable[..., Any]) -> Network:
    """The network of `build(key)`, or of `build(key, inputs)` if it takes the inputs' count.

    The model gets one example at a time, under the axis name "batch". It also gets any
    `state`, as BatchNorm does, and `key` if it takes one. Outside updates it is in inference mode.
    """
    try:
        import equinox as eqx
    except ImportError:
        raise InputError('This needs an extra: pip install ".[equinox]"') from None

    def init(key: jax.Array, inputs: PyTree) -> tuple[PyTree, PyTree]:
        model, state = eqx.nn.make_with_state(_built)(build, key, inputs)
        arrays = _by_path(eqx.filter(model, eqx.is_inexact_array))
        return unflatten_dict(
            {_stored(k, x): x.T if _stored(k, x) != k else x for k, x in arrays.items()}
        ), _nested(state)

    def apply(weights: PyTree, variables: PyTree, inputs: PyTree, key: Any, training: bool) -> Any:
        model, state = eqx.nn.make_with_state(_built)(build, jax.random.key(0), inputs)
        like, static = eqx.partition(model, eqx.is_inexact_array)
        flat, state = flatten_dict(weights), _filled(state, variables)
        arrays = {
            k: flat[k] if k in flat else flat[_stored(k, x)].T for k, x in _by_path(like).items()
        }
        model = eqx.nn.inference_mode(
            eqx.combine(_filled(like, unflatten_dict(arrays)), static), not training
        )

        def one(x: PyTree, key: jax.Array) -> Any:
            keyed = {"key": key} if "key" in inspect.signature(model.__call__).parameters else {}
            return model(x, state, **keyed) if variables else (model(x, **keyed), state)

        keys = jax.random.split(key, len(jax.tree.leaves(inputs)[0]))
        features, state = jax.vmap(one, out_axes=(0, None), axis_name="batch")(inputs, keys)
        return features, _nested(state)

    return Network(init, apply)


def _from_nnx(build: Callable[..., Any]) -> Network:
    from flax import nnx

    def parts(model: Any) -> Any:
        return nnx.split(model, nnx.Param, nnx.RngState, ...)

    def init(key: jax.Array, inputs: PyTree) -> tuple[PyTree, PyTree]:
        model = _built(build, nnx.Rngs(key), inputs)
        if not isinstance(model, nnx.Module):
            raise InputError(f"A function as a network must make an NNX module, not {type(model)}.")
        _, weights, _, variables = parts(model)
        return _nested(nnx.to_pure_dict(weights)), _nested(nnx.to_pure_dict(variables))

    def apply(weights: PyTree, variables: PyTree, inputs: PyTree, key: Any, training: bool) -> Any:
        # Built anew, it has fresh random streams. The compiler drops its fresh weights.
        graph, fresh, streams, others = parts(_built(build, nnx.Rngs(key), inputs))
        for state, stored in ((fresh, weights), (others, variables)):
            nnx.replace_by_pure_dict(state, _filled(nnx.to_pure_dict(state), stored))
        model = nnx.merge(graph, fresh, streams, others)
        model.train() if training else model.eval()
        features = model(inputs)
        return features, _nested(nnx.to_pure_dict(parts(model)[3]))

    return Network(init, apply)


class _Adapted(nn.Module):
    network: Network

    @nn.compact
    def __call__(self, inputs: PyTree, train: bool) -> PyTree:
        if self.is_initializing():
            weights, variables = self.network.init(self.make_rng("params"), inputs)
            self.put_variable("params", "weights", weights)
            self._keep(variables)
        weights, variables = (
            self.get_variable("params", "weights", {}),
            self.get_variable("state", "variables", {}),
        )
        key = self.make_rng("dropout") if train else jax.random.key(0)
        features, variables = self.network.apply(weights, variables, inputs, key, train)
        if train:
            self._keep(variables)
        return features

    def _keep(self, variables: PyTree) -> None:
        if jax.tree.leaves(variables):
            self.put_variable("state", "variables", variables)


def _built(build: Callable[..., Any], source: Any, inputs: PyTree) -> Any:
    """An actor and a critic can differ in their inputs, so a builder may ask how many there are."""
    wanted = [x for x in inspect.signature(build).parameters.values() if x.default is x.empty]
    given = source, flatten(inputs).shape[1]
    if [x.kind for x in wanted] == [inspect.Parameter.KEYWORD_ONLY]:
        return build(**{wanted[0].name: source})
    return build(*given[: max(1, len(wanted))])


def _by_path(tree: PyTree) -> dict[tuple[str, ...], jax.Array]:
    return {
        tuple(jax.tree_util.keystr((x,), simple=True) for x in path): jnp.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _nested(tree: PyTree) -> PyTree:
    """Any pytree as dicts with text keys, which flax and checkpoints can hold."""
    return unflatten_dict(_by_path(tree))


def _filled(like: PyTree, nested: PyTree) -> PyTree:
    flat = flatten_dict(nested)
    return jax.tree.unflatten(jax.tree.structure(like), [flat[path] for path in _by_path(like)])


def _stored(path: tuple[str, ...], x: jax.Array) -> tuple[str, ...]:
    """equinox's `[outputs, inputs]` matrices are stored as flax's, which noisy layers look for."""
    return (*path[:-1], "kernel") if path[-1] == "weight" and x.ndim == 2 else path
