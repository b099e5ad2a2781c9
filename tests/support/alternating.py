"""Factorisations and large hierarchies as users might write them, and their look-alikes."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

USERS = 5
ITEMS = 4
LEVELS = 300


def normal(name, *shape, loc=0.0, scale=1.0):
    return numpyro.sample(name, dist.Normal(loc, scale).expand(shape).to_event(len(shape)))


def spread(name, *shape):
    return numpyro.sample(name, dist.HalfNormal(1.0).expand(shape).to_event(len(shape)))


def observe(value, reward, noise=0.6):
    numpyro.sample("reward", dist.Normal(value, noise), obs=reward)


def plain(arm, context, num_arms, reward=None):
    users = normal("users", USERS, 2)
    with numpyro.plate("arm", num_arms):
        items = normal("items", 2)
    observe((users[context["user"]] * items[arm]).sum(-1), reward)


def transposed(context, reward=None):
    """Both sides come from the context, and the rank is the first axis."""
    users = normal("users", 2, USERS)
    items = normal("items", 2, ITEMS)
    product = jnp.einsum("kn,kn->n", users[:, context["user"]], items.T[context["item"]].T)
    observe(normal("mean") + product, reward, spread("noise"))


def centred(arm, context, num_arms, reward=None):
    """A learnt population of users, whose spread the items share."""
    width = numpyro.sample("width", dist.LogNormal(-0.3, 0.4))
    middle = numpyro.sample("middle", dist.StudentT(5.0).expand([2]).to_event(1))
    users = normal("users", USERS, 2, loc=middle, scale=width)
    items = normal("items", num_arms, 2, scale=width)
    observe(jax.vmap(jnp.dot)(jnp.take(users, context["user"], axis=0), items[arm]), reward)


def side_features(arm, context, num_arms, reward=None):
    """Non-centred before the lookup, with the bias in the first column."""
    users = spread("user_spread", 3) * normal("users", USERS, 3)
    items = normal("items", num_arms, 2)
    taste = users[context["user"], 1:] + context["x"] @ normal("taste", 2, 2, scale=0.5)
    bias = users[context["user"], 0] + context["x"] @ normal("weights", 2)
    observe(bias + (taste * items[arm]).sum(-1), reward)


def three_way(arm, context, num_arms, reward=None):
    users = normal("users", USERS, 2)[context["user"]]
    moods = normal("moods", ITEMS, 2, loc=1.0, scale=0.5)[context["item"]]
    observe((users * moods * normal("items", num_arms, 2)[arm]).sum(-1), reward)


def clicks(arm, context, num_arms, reward=None):
    users = spread("user_spread") * normal("users", USERS, 2)[context["user"]]
    product = (users * normal("items", num_arms, 2)[arm]).sum(-1)
    logits = normal("mean") + normal("item_bias", num_arms)[arm] + product
    numpyro.sample("reward", dist.Bernoulli(logits=logits), obs=reward)


def counts(arm, context, num_arms, reward=None):
    users = normal("users", USERS, 2, scale=0.6)[context["user"]]
    product = (users * normal("items", num_arms, 2, scale=0.6)[arm]).sum(-1)
    exposure = 2 + jnp.abs(context["x"][:, 0])
    numpyro.sample("reward", dist.Poisson(exposure * jnp.exp(normal("mean") + product)), obs=reward)


def correlated(arm, context, num_arms, reward=None):
    """Multivariate priors, of which the users' is learnt."""
    widths = numpyro.sample("widths", dist.LogNormal(-0.3, 0.3).expand([2]).to_event(1))
    root = widths[:, None] * numpyro.sample("correlation", dist.LKJCholesky(2, 2.0))
    tied = np.array([[1.0, 0.6], [0.6, 1.0]])
    with numpyro.plate("user", USERS):
        users = numpyro.sample("users", dist.MultivariateNormal(jnp.ones(2), scale_tril=root))
    with numpyro.plate("arm", num_arms):
        items = numpyro.sample("items", dist.MultivariateNormal(jnp.zeros(2), tied))
        bias = normal("bias")
    weights = numpyro.sample("weights", dist.MultivariateNormal(jnp.zeros(2), tied))
    product = (users[context["user"]] * items[arm]).sum(-1)
    observe(bias[arm] + product + context["x"] @ weights, reward)


FACTORISATIONS = [plain, transposed, centred, correlated, side_features, three_way, clicks, counts]


def pooled_clicks(arm, context, num_arms, reward=None):
    """A centred hierarchy, whose mean trades off against the arms' effects."""
    levels = normal("levels", LEVELS, loc=normal("middle", loc=-1.0), scale=spread("width"))
    logits = levels[context["level"]] + normal("arms", num_arms, scale=0.5)[arm]
    numpyro.sample("reward", dist.Bernoulli(probs=jax.nn.sigmoid(logits)), obs=reward)


def pooled_amounts(context, reward=None):
    """A non-centred hierarchy, with a population whose priors are not Normal."""
    middle = numpyro.sample("middle", dist.Uniform(-3.0, 3.0))
    levels = middle + jnp.exp(normal("log_width", scale=0.5)) * normal("raw", LEVELS)
    value = levels[context["level"]] + context["x"] @ normal("weights", 2)
    observe(value, reward, spread("noise"))


def crossed(context, reward=None):
    first = normal("first", LEVELS, scale=spread("first_width"))[context["level"]]
    second = spread("second_width") * normal("second", LEVELS)[context["other"]]
    observe(normal("mean") + first + second + context["x"] @ normal("weights", 2), reward)


HIERARCHIES = [pooled_clicks, pooled_amounts, crossed]


def _sides(arm, context, num_arms, prior=None):
    prior = (prior or dist.Normal()).expand([USERS, 2]).to_event(2)
    return numpyro.sample("users", prior)[context["user"]], normal("items", num_arms, 2)[arm]


def squashed(arm, context, num_arms, reward=None):
    users, items = _sides(arm, context, num_arms)
    observe(jnp.tanh((users * items).sum(-1)), reward)


def distance(arm, context, num_arms, reward=None):
    users, items = _sides(arm, context, num_arms)
    observe(-((users - items) ** 2).sum(-1), reward)


def heavy_prior(arm, context, num_arms, reward=None):
    users, items = _sides(arm, context, num_arms, dist.StudentT(3.0))
    observe((users * items).sum(-1), reward)


def heavy_noise(arm, context, num_arms, reward=None):
    users, items = _sides(arm, context, num_arms)
    numpyro.sample("reward", dist.StudentT(3.0, (users * items).sum(-1)), obs=reward)


def noisier_when_liked(arm, context, num_arms, reward=None):
    users, items = _sides(arm, context, num_arms)
    value = (users * items).sum(-1)
    observe(value, reward, jnp.exp(value))


def symmetric(arm, context, reward=None):
    people = normal("people", USERS, 2)
    observe((people[context["user"]] * people[arm]).sum(-1), reward)


def with_neighbour(arm, context, num_arms, reward=None):
    """Each row reads two users, so the users are not independent given the items."""
    users = normal("users", USERS, 2)
    both = users[context["user"]] + users[(context["user"] + 1) % USERS]
    observe((both * normal("items", num_arms, 2)[arm]).sum(-1), reward)


def households(arm, context, num_arms, reward=None):
    """Two users share a row of factors, and one row is never read."""
    users = normal("users", USERS, 2)[np.array([0, 0, 1, 2, 3])][context["user"]]
    observe((users * normal("items", num_arms, 2)[arm]).sum(-1), reward)


def drifting_tastes(arm, context, num_arms, reward=None):
    users = normal("steps", USERS, 2).cumsum(0)[context["user"]]
    observe((users * normal("items", num_arms, 2)[arm]).sum(-1), reward)


def similar_users(arm, context, num_arms, reward=None):
    """The multivariate prior runs across the users, and not within each."""
    prior = dist.MultivariateNormal(jnp.zeros(USERS), 0.5 + np.eye(USERS)).expand([2]).to_event(1)
    users = numpyro.sample("users", prior).T[context["user"]]
    observe((users * normal("items", num_arms, 2)[arm]).sum(-1), reward)


def penalised(arm, context, num_arms, reward=None):
    users = normal("users", USERS, 2)
    numpyro.factor("alike", -jnp.abs(users[1:] - users[:-1]).sum())
    observe((users[context["user"]] * normal("items", num_arms, 2)[arm]).sum(-1), reward)


def pinned(arm, context, num_arms, reward=None):
    """The first item is the population's mean itself, which could not move while it is held."""
    own = spread("width") * normal("raw", num_arms) * (jnp.arange(num_arms) > 0)
    observe(normal("users", USERS)[context["user"]] * (normal("mean") + own)[arm], reward)


def pinned_at_times(arm, context, num_arms, reward=None):
    own = jnp.maximum(normal("width"), 0.0) * normal("raw", num_arms)
    observe(normal("users", USERS)[context["user"]] * (normal("mean") + own)[arm], reward)


def own_product(arm, num_arms, reward=None):
    observe(normal("a", num_arms)[arm] * normal("b", num_arms)[arm], reward)


def small_hierarchy(arm, context, num_arms, reward=None):
    levels = spread("width") * normal("raw", USERS)[context["user"]]
    numpyro.sample(
        "reward", dist.Bernoulli(logits=levels + normal("arms", num_arms)[arm]), obs=reward
    )


LOOK_ALIKES = [
    squashed,
    distance,
    heavy_prior,
    heavy_noise,
    noisier_when_liked,
    symmetric,
    with_neighbour,
    households,
    drifting_tastes,
    similar_users,
    penalised,
    pinned,
    pinned_at_times,
    own_product,
    small_hierarchy,
]


def inputs(model, count, seed=0):
    """Return rows for a model. The last user and the last tenth of the levels have none."""
    rng = np.random.default_rng(seed)
    context = {
        "user": rng.integers(USERS - 1, size=count),
        "item": rng.integers(ITEMS, size=count),
        "level": (0.9 * LEVELS * rng.random(count) ** 3).astype(int),
        "other": (0.9 * LEVELS * rng.random(count) ** 2).astype(int),
        "x": rng.normal(size=(count, 2)),
    }
    every = {"arm": rng.integers(ITEMS, size=count), "context": context, "num_arms": ITEMS}
    taken = model.__code__.co_varnames[: model.__code__.co_argcount]
    return {name: x for name, x in every.items() if name in taken}


def data(model, count, seed=0):
    """Return rows with rewards that are drawn from the model's prior."""
    rows = inputs(model, count, seed)
    given = jax.tree.map(lambda x: x if isinstance(x, int) else jnp.asarray(x), rows)
    trace = numpyro.handlers.trace(numpyro.handlers.seed(model, seed)).get_trace(**given)
    return rows | {"reward": np.asarray(trace["reward"]["value"], float)}


def values(posterior, model, draws=4000):
    """Return draws of the values of new rows, among them a user and a level without any."""
    rows = inputs(model, 40, seed=99)
    rows.pop("num_arms", None)
    rows["context"]["user"][:8] = USERS - 1
    rows["context"]["level"][:8] = LEVELS - 1
    return posterior.predict(draws, seed=0, **rows)["value"]


def gaps(found, reference):
    """Return the worst gap between medians in sd, and the worst factor in an 80% interval."""
    ours, theirs = (np.quantile(x, [0.1, 0.5, 0.9], axis=0) for x in (found, reference))
    width = theirs[2] - theirs[0]
    shift = np.abs(ours[1] - theirs[1]) / (width / 2.563)
    return shift.max(), np.exp(np.abs(np.log((ours[2] - ours[0]) / width)).max())
