"""Breaks the library on purpose, one way at a time, and says whether `make test` notices.

`python tests/support/breaks.py [NAME...]` works on copies of the checkout, and fails if a fault
goes unnoticed. It runs only the test that each fault names, without the cases of `make verify`.
"""

import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

ROOT = pathlib.Path(__file__).parents[2]


class Fault(NamedTuple):
    file: str
    piece: str
    broken: str
    """What takes the place of that piece of the file."""
    test: str
    """A test that ought to notice."""


BREAKS = {
    "a prefix of the token will do": Fault(
        "service/http/app.py",
        'hmac.compare_digest(given.strip().encode("latin-1"), secret)',
        'secret.startswith(given.strip().encode("latin-1"))',
        "service/test_routes.py::test_every_route_but_one_needs_the_token",
    ),
    "a bad request fails its whole batch": Fault(
        "service/http/batches.py",
        "if len(questions) == 1:",
        "if len(questions) > 1:\n                return [refusal_of(error)] * len(questions)\n            else:",
        "service/test_batches.py::test_a_request_fares_in_a_batch_as_it_does_alone",
    ),
    "a client is told the store's address": Fault(
        "service/http/refusals.py",
        "return STORE_IS_DOWN",
        "return Refusal(503, str(error))",
        "service/test_batches.py::test_a_store_that_fails_is_waited_for_once_and_is_not_named",
    ),
    "the requests of a prepared batch share one draw": Fault(
        "agent/serving/steady.py",
        "ahead += len(places)",
        "pass",
        "agent/test_readiness.py::test_its_batches_are_independent_draws_with_the_exact_chances",
    ),
    "a saved state may hold NaN": Fault(
        "agent/saving/saved_values.py",
        "_finite(what, _of_live_draws(name, state))",
        "pass",
        "agent/test_crafted_files.py::test_the_states_of_other_methods_and_formats_are_checked",
    ),
    "a saved array is unpacked at any size": Fault(
        "agent/saving/saved_sizes.py",
        "needed <= allowed",
        "True",
        "agent/test_crafted_files.py::test_a_size_that_nothing_accounts_for_is_refused",
    ),
    "a fork before the import goes unnoticed": Fault(
        "system/forking.py",
        "return bool(flags & _FORKED_WITHOUT_EXEC) and not any(map(_is_of_xla, threads))",
        "return False",
        "system/test_forking.py::test_only_a_fork_after_jax_has_started_is_refused",
    ),
    "a budget has one price, and no lottery": Fault(
        "policies/budgets/policy.py",
        "jnp.where(lot < price.chance, price.high, price.low)",
        "price.high",
        "agent/test_budgets.py::test_a_sharp_posterior_mixes_arms_and_past_rows_are_not_spending",
    ),
    "a new arm is tried only in one slate": Fault(
        "modeling/derived/sameness.py",
        "if row.slate is None:",
        "if True:",
        "agent/test_slates.py::test_an_arm_is_refused_if_it_would_give_the_members_of_slates_other_latents",
    ),
    "a NaN gradient ends a climb": Fault(
        "sets/ascent.py",
        "gradient = rarely(lacking, lambda: differences(point, value), gradient)",
        "pass",
        "sets/test_points.py::test_a_score_without_a_finite_gradient_is_climbed",
    ),
    "a cascade teaches what was not seen": Fault(
        "envs/cascade.py",
        "seen.astype(float)",
        "jnp.ones(len(seen))",
        "envs/test_slates.py::test_a_cascade_teaches_down_to_the_first_click",
    ),
    "a solver's padding is learnt": Fault(
        "envs/slates.py",
        "batch.weight * real",
        "batch.weight",
        "envs/test_slates.py::test_a_solver_gets_the_eligible_scores_whole_and_plays_any_number",
    ),
    "a position is compared across arms": Fault(
        "checking/positions.py",
        "gap = _CONTRASTS[ranges] - _means(shown[arm], _CONTRASTS)",
        "gap = _CONTRASTS[ranges] - 0.5",
        "checking/test_positions.py::test_a_contrast_is_the_covariance_of_position_and_score_within_arms",
    ),
    "the rows of a slate count as independent": Fault(
        "offline/intervals.py",
        "if slate is None or slate.max() + 1 == len(slate):",
        "if True:",
        "offline/test_positions.py::test_intervals_allow_for_the_rows_of_a_slate_varying_together",
    ),
    "an agent is judged by its first position": Fault(
        "offline/per_arm.py",
        "[own, log._position[rows]]",
        "[own, 0]",
        "offline/test_positions.py::test_an_agent_is_judged_by_the_slate_of_each_size_that_it_would_choose",
    ),
    "a cascade's log is judged as if whole": Fault(
        "offline/slates.py",
        "_FALSE_ALARM = 1e-4",
        "_FALSE_ALARM = 0",
        "offline/test_positions.py::test_what_would_be_biased_is_refused",
    ),
    "sorting is taken for the best assignment": Fault(
        "rounds/assignments.py",
        "beats_the_rest & no_gain_by_trading",
        "beats_the_rest",
        "sets/test_offers.py::test_an_assignment_is_as_good_as_scipys",
    ),
    "a holdout's slates keep the policy's propensities": Fault(
        "agent/state/compiled/holdout.py",
        "rest = jax.vmap(_led_by, (None, 0))(first, tallied)[:, 1:]",
        "rest = tallied[:, 1:]",
        "agent/test_slates.py::test_a_holdouts_arm_comes_first_and_propensities_count_it",
    ),
    "rows after one that was not seen move up": Fault(
        "agent/state/records.py",
        "batch._replace(positions=position.tobytes())",
        "batch._replace(positions=(np.arange(len(owner)) - owner.searchsorted(owner)).tobytes())",
        "agent/test_slates.py::test_a_position_that_was_not_seen_teaches_nothing_and_is_not_counted",
    ),
    "each position gets a draw of its own": Fault(
        "inference/gaussian.py",
        "inputs.features is inputs.position is None",
        "inputs.features is None",
        "agent/test_slates.py::test_an_arms_weights_are_drawn_once_for_all_its_positions",
    ),
    "a simulation's threads leave the caller's device": Fault(
        "system/threads.py",
        "    jax.default_device(device).__enter__()",
        "    pass",
        "tracing/test_devices.py::test_a_simulations_threads_keep_to_the_callers_device",
    ),
    "a mask may tie an effect to its mean": Fault(
        "modeling/alternation/proof.py",
        "any(may_pin_a_hyper(part, route) for route in routes)",
        "False",
        "modeling/test_alternation.py::test_a_look_alike_is_not_alternated",
    ),
    "weights stay put when an earlier column grows": Fault(
        "inference/nesting.py",
        "runs = {} if placement is None else placement.latents",
        "runs = {}",
        "agent/test_open_columns.py::test_what_was_learnt_follows_its_weights_when_an_earlier_column_grows",
    ),
    "any model gets spare levels": Fault(
        "policies/spare_levels.py",
        "if not placement.harmless:",
        "if False:",
        "agent/test_open_columns.py::test_a_model_that_would_notice_spare_places_gets_none",
    ),
    "two workers give one code to two levels": Fault(
        "agent/store/sql/levels.py",
        "if not free:",
        "if False:",
        "agent/test_store.py::test_workers_that_meet_different_levels_at_once_agree_on_their_codes",
    ),
    "a gap spoils the gradient": Fault(
        "modeling/read.py",
        "guard_derivatives(program.graph)",
        "pass",
        "inputs/test_missing.py::test_a_gap_behind_a_choice_spoils_no_gradient",
    ),
    "a walk passes as diagonal": Fault(
        "inference/laplace/diagonal.py",
        "return off.any()",
        "return off.any() & False",
        "inference/test_large_blocks.py::test_diagonal_laplace_is_not_healthy_on_a_walk",
    ),
    "a block's move is not corrected": Fault(
        "inference/alternating/proposals.py",
        "gain + (self.noise**2 - back).sum(-1) / 2",
        "gain",
        "inference/test_alternating.py::test_a_move_keeps_a_skewed_distribution",
    ),
    "a running total loses its Jacobian": Fault(
        "modeling/sparsity/coordinates.py",
        "log_jacobian -= jnp.log(jnp.abs(slope)).sum()",
        "pass",
        "inference/test_sparse.py::test_a_learnt_step_size_has_the_posterior_of_a_kalman_filter",
    ),
    "a stray prediction calls for no refit": Fault(
        "inference/sparse/method.py",
        "jnp.where(strayed, soon, schedule.fitted)",
        "schedule.fitted",
        "inference/test_sparse.py::test_a_day_of_counts_gives_the_posterior_of_a_fit_in_any_order",
    ),
    "an unhealthy posterior stops": Fault(
        "agent/agent.py",
        "rule) and self.health.ok",
        "rule)",
        "agent/test_saving.py::test_a_row_that_was_left_out_stays_in_the_health",
    ),
    "a changed reward is accepted": Fault(
        "agent/feedback/matching.py",
        "if record.reward != reward and",
        "if False and",
        "agent/test_agent.py::test_a_bad_call_is_refused_and_changes_nothing",
    ),
    "a window's last moment is late": Fault(
        "agent/feedback/matching.py",
        "window < stamp",
        "window <= stamp",
        "agent/test_late_rewards.py::test_additions_inside_the_window_count_in_any_order",
    ),
    "propensities forget the floor": Fault(
        "agent/state/compiled/holdout.py",
        "(1 - share) * (wins / draws) + share * eligible / eligible.sum()",
        "wins / draws",
        "agent/test_agent.py::test_a_slate_is_ranked_and_its_propensities_are_by_position",
    ),
    "a holdout is left out of propensities": Fault(
        "agent/state/compiled/holdout.py",
        "return self.shares + unheld",
        "return unheld",
        "agent/test_both_paths.py::test_decisions_follow_the_posterior_of_all_rewards_so_far",
    ),
    "a draw that was made ahead decides twice": Fault(
        "agent/serving/drawn_ahead.py",
        "played.append(replaced.get(place, place))",
        "played.append(place)",
        "agent/test_both_paths.py::test_a_propensity_is_the_share_of_fresh_draws_that_hold_the_one_played",
    ),
    "an arm keeps its draws after a reward": Fault(
        "agent/serving/drawn_ahead.py",
        "if (first, second) != drawn_for[arm]:",
        "if drawn_for[arm] is None:",
        "agent/test_both_paths.py::test_decisions_follow_the_posterior_of_all_rewards_so_far",
    ),
    "NumPy leaves a holdout out of propensities": Fault(
        "agent/serving/on_host.py",
        "chances[place] += its_share",
        "chances[place] += its_share / 2",
        "agent/test_both_paths.py::test_decisions_follow_the_posterior_of_all_rewards_so_far",
    ),
    "NumPy narrows a Gaussian too little": Fault(
        "agent/state/host/steps.py",
        "narrowing + math.sqrt(narrowing)",
        "2 * narrowing",
        "agent/test_both_paths.py::test_decisions_follow_the_posterior_of_all_rewards_so_far",
    ),
    "NumPy gives a tie to the first arm": Fault(
        "agent/serving/drawn_ahead.py",
        "streams.at(_TIES, made).random(won.shape)",
        "0.0",
        "agent/test_both_paths.py::test_ties_are_broken_evenly",
    ),
    "the arms' counts forget past rows": Fault(
        "agent/learning/past_rows.py",
        "np.asarray(rows.arm), occasions.counts)",
        "np.asarray(rows.arm), occasions.weight)",
        "inputs/test_occasions.py::test_clicks_and_views_add_to_a_beta",
    ),
    "old rows never age": Fault(
        "agent/learning/next_snapshot.py",
        "snapshot.share_kept(now, settings)",
        "1.0",
        "agent/test_late_rewards.py::test_rows_fade_by_the_clock",
    ),
    "format 1 changes its coding of text": Fault(
        "agent/saving/format_1.py",
        '"ordinal_text": True',
        '"ordinal_text": False',
        "agent/test_saving.py::test_each_format_keeps_its_coding_of_text",
    ),
    "format 1 counts its unlearnt rewards twice": Fault(
        "agent/saving/format_1.py",
        "== _READY], 1)",
        "== _READY], 0)",
        "agent/test_saving.py::test_saves_and_copies_change_nothing_and_old_files_open",
    ),
    "open decisions ignore their rate": Fault(
        "agent/learning/open_decisions.py",
        "counted = (1 - chance) / (1 - chance * share)",
        "counted = 1 + 0 * chance",
        "agent/test_late_rewards.py::test_open_decisions_carry_their_true_information",
    ),
    "windows close one moment late in memory": Fault(
        "agent/store/memory.py",
        "while self._deadlines and self._deadlines[0][0] <= now:",
        "while self._deadlines and self._deadlines[0][0] + 1 <= now:",
        "agent/test_store.py::test_a_file_of_format_1_moves_into_a_store_and_out_again",
    ),
    "a stale snapshot is published": Fault(
        "agent/store/sql/following.py",
        "standing.version != base.version or ",
        "",
        "agent/test_restoring.py::test_a_checkpoint_from_an_old_snapshot_is_refused",
    ),
    "a worker keeps the rewards that a backup has undone": Fault(
        "agent/store/sql/link.py",
        "if not reply.intact:",
        "if False:",
        "agent/test_restoring.py::test_workers_follow_a_restored_backup",
    ),
    "a worker mixes the parts of two histories": Fault(
        "agent/store/sql/checkpoints.py",
        "!= rows[0].total:",
        "< 0:",
        "agent/test_restoring.py::test_parts_that_a_restored_backup_has_changed_are_read_again",
    ),
    "a choice misses another worker's reward": Fault(
        "agent/store/sql/writing.py",
        "known_turn=None if news is None else link.head.turn",
        "known_turn=None",
        "agent/test_restoring.py::test_each_decision_knows_every_reward_that_any_worker_has_taken",
    ),
    "an event counts twice": Fault(
        "agent/feedback/events.py",
        "if (before := _known(record).get(event)) is None:",
        "if (before := None) is None:",
        "agent/test_operating.py::test_events_in_any_order_and_any_number_of_times_add_up_once",
    ),
    "pruning forgets what it drops": Fault(
        "agent/learning/starting_over.py",
        "_Kept(gone, [], 0.0, 0.0)",
        "_Kept([], [], 0.0, 0.0)",
        "agent/test_operating.py::test_after_pruning_a_late_delivery_is_learnt_and_a_retraction_is_exact",
    ),
    "misfit is never beyond doubt": Fault(
        "checking/evidence.py",
        "_BEYOND_DOUBT = 6.0",
        "_BEYOND_DOUBT = 600.0",
        "checking/test_check.py::test_the_quick_look_for_gross_misfit_excuses_what_the_findings_do",
    ),
    "a live agent is never checked": Fault(
        "checking/monitor.py",
        "return self.held >= max(block,",
        "return self.held >= max(10**9 * block,",
        "checking/test_check.py::test_an_agent_warns_once_and_its_scores_survive_saving",
    ),
    "calibration passes everything": Fault(
        "comparison/calibration.py",
        "len(self.table) > _FALSE_ALARM",
        "len(self.table) >= 0",
        "comparison/test_calibration.py::test_rows_counted_twice_are_caught",
    ),
    "choices differ twice as much": Fault(
        "comparison/distance.py",
        ".sum(-1).mean() / 2",
        ".sum(-1).mean()",
        "comparison/test_comparison.py::test_mean_field_is_too_narrow_and_too_wide_by_the_closed_form",
    ),
    "retired items keep their rates": Fault(
        "envs/changing.py",
        "jnp.where(world.retired, self._rates(key), world.rates)",
        "world.rates",
        "envs/test_chapelle_li.py::test_an_item_retires_at_the_stated_rate_and_its_successor_is_a_new_draw",
    ),
    "side observations count padding": Fault(
        "envs/wrappers.py",
        "(jnp.arange(width) < seen.sum())",
        "(jnp.arange(width) < width)",
        "envs/test_settings.py::test_side_observations_reveal_the_neighbours_and_nothing_else",
    ),
    "chains that disagree are healthy": Fault(
        "health/checks.py",
        'DISAGREE: not statistics["r_hat"] <= (1.01 if strict else 1.05)',
        "DISAGREE: False",
        "fitting/test_health.py::test_smc_weighs_two_modes_that_nuts_cannot_cross",
    ),
    "draws that drift are healthy": Fault(
        "health/checks.py",
        "else OFF: found.off}",
        "else OFF: False}",
        "fitting/test_trust.py::test_thousands_of_latents_are_checked",
    ),
    "a learnt Gaussian prior is too wide": Fault(
        "fitting/priors.py",
        "return mean, root @ root.T",
        "return mean, 2 * root @ root.T",
        "fitting/test_learnt_priors.py::test_two_exact_fits_in_turn_equal_one_and_an_agent_keeps_the_prior",
    ),
    "a learnt Beta prior is too tight": Fault(
        "families/priors.py",
        "total = mean * (1 - mean) / draws.var(0) - 1",
        "total = 2 * mean * (1 - mean) / draws.var(0) - 1",
        "fitting/test_learnt_priors.py::test_conjugate_parts_stay_exact_and_another_model_takes_what_it_shares",
    ),
    "counts ignore failures": Fault(
        "families/statistics.py",
        'known.get("total_count", 1) - y',
        'known.get("total_count", 1) + 0 * y',
        "inference/test_conjugate.py::test_beta_binomial_with_trials_from_the_context",
    ),
    "a subclass gets its parent's shortcuts": Fault(
        "families/table.py",
        "return Family(categorical=parent.categorical, correlated=parent.correlated)",
        "return parent",
        "families/test_table.py::test_a_subclass_inherits_no_shortcut",
    ),
    "counts never fade": Fault(
        "inference/conjugate/counts.py",
        "(fade * state[0], fade * state[1])",
        "(fade * state[0], state[1])",
        "policies/test_policies.py::test_a_discount_fades_wins_and_losses_alike_whenever_they_are_learnt",
    ),
    "scale is not squared": Fault(
        "inference/conjugate/counts.py",
        "x / scale**2",
        "x / scale",
        "policies/test_policies.py::test_thompson_plays_an_arm_with_its_chance_of_being_best",
    ),
    "regression ignores weights": Fault(
        "inference/conjugate/regression.py",
        "jnp.sqrt(weight) * part.T",
        "part.T",
        "inputs/test_occasions.py::test_a_models_own_argument_is_not_taken_for_the_option",
    ),
    "Langevin runs too hot": Fault(
        "inference/langevin/chain.py",
        "jnp.sqrt(1 - kept**2) * fresh",
        "1.5 * jnp.sqrt(1 - kept**2) * fresh",
        "inputs/test_occasions.py::test_whole_weights_are_repeated_rows_under_every_method",
    ),
    "Laplace online keeps a faded prior": Fault(
        "inference/laplace/dense.py",
        "* (1.0 if fade is None else fade)",
        "* 1.0",
        "policies/test_policies.py::test_methods_forget_rows_but_not_the_prior_and_scale_their_sd",
    ),
    "the marginal's gradient ignores the spread": Fault(
        "inference/lazy/collapsed.py",
        "jnp.asarray(np.sqrt(size + 1) * corners)",
        "jnp.asarray(0 * corners)",
        "inference/test_tree.py::test_the_collapsed_density_and_its_gradient_are_the_marginals",
    ),
    "draws are not reweighted": Fault(
        "inference/lazy/nuts.py",
        "log_weight = weights.summarised + weights.rows - weights.start",
        "log_weight = 0 * weights.start",
        "inference/test_plans.py::test_reweighted_draws_follow_quadrature_and_an_unplayed_arm_keeps_its_whole_prior",
    ),
    "skew does not move the mean": Fault(
        "inference/lazy/skew.py",
        "BlockGaussian(mode.mean + transform(mode.root, mean), root,",
        "BlockGaussian(mode.mean, root,",
        "fitting/test_trust.py::test_auto_keeps_the_sharp_edge_of_an_arm_with_no_clicks",
    ),
    "NUTS always takes the last point": Fault(
        "inference/nuts/tree.py",
        "lots[0] < log_weight - of_candidate",
        "lots[0] < 0",
        "inference/test_tree.py::test_a_transition_keeps_its_target_and_goes_as_far_as_numpyros",
    ),
    "NUTS keeps a subtree that turned": Fault(
        "inference/nuts/tree.py",
        "spoilt = diverging | _any_turned(starts, innermost, closed, latest, midway)",
        "spoilt = diverging",
        "inference/test_tree.py::test_a_transition_keeps_its_target_and_goes_as_far_as_numpyros",
    ),
    "SMC halves the evidence": Fault(
        "inference/smc/engine.py",
        "weight = (1 - taken) * kept * old.chunks.weight + taken * history.chunks.weight",
        "weight = ((1 - taken) * kept * old.chunks.weight + taken * history.chunks.weight) / 2",
        "fitting/test_health.py::test_samplers_match_posteriordb",
    ),
    "SVI doubles its entropy": Fault(
        "inference/svi/gaussian.py",
        "return -entropy - jax.vmap",
        "return -2 * entropy - jax.vmap",
        "inference/test_approximate.py::test_other_methods_are_near_on_a_linear_model",
    ),
    "hashes differ from the release's": Fault(
        "inputs/hashing.py",
        '.digest(), "big")',
        '.digest(), "little")',
        "envs/test_chapelle_li.py::test_hashes_are_the_documented_ones",
    ),
    "labels are matched by position": Fault(
        "inputs/labels.py",
        "lambda x: x.iloc[reordering(x.index, wanted)]",
        "lambda x: x",
        "inputs/test_labels.py::test_worlds_follow_labels",
    ),
    "trials are not counted": Fault(
        "inputs/occasions.py",
        "else self.weight * self.trials",
        "else self.weight",
        "inputs/test_occasions.py::test_counts_come_in_any_container",
    ),
    "afternoons are mornings": Fault(
        "inputs/times.py",
        'hour % 12 + 12 * (half.lower() == "p")',
        "hour % 12",
        "inputs/test_times.py::test_what_python_writes_is_read_back",
    ),
    "a constant propensity may exceed 1": Fault(
        "logs/read.py",
        "propensity, 0, 1, above=True)",
        "propensity, 0, 100, above=True)",
        "logs/test_logs.py::test_a_constant_propensity_must_be_a_probability",
    ),
    "coupled rows are accepted": Fault(
        "modeling/guards/contract.py",
        "1e-5, 1e-9, equal_nan=True",
        "1e5, 1e9, equal_nan=True",
        "modeling/test_models.py::test_a_model_that_breaks_the_contract_is_refused",
    ),
    "equal numbers in a closure are merged": Fault(
        "tracing/graph.py",
        "[*self.constants.values(), *single]",
        "[*self.constants.values()]",
        "tracing/test_cache.py::test_equal_numbers_in_a_closure_are_known_by_their_places",
    ),
    "a scattered amount counts as an index": Fault(
        "tracing/primitives/table.py",
        '"scatter-add": Sum(data=(0, 2),',
        '"scatter-add": Sum(data=(0,),',
        "modeling/test_primitives.py::test_a_negative_amount_that_is_written_at_an_index_is_no_index",
    ),
    "the prior lacks its Jacobian": Fault(
        "modeling/model.py",
        "return total + self.log_density(",
        "return 0 * total + self.log_density(",
        "modeling/test_models.py::test_a_poisson_prior_has_its_shape_and_rate_and_the_jacobian_of_its_logarithm",
    ),
    "a model's arrays are not in its key": Fault(
        "modeling/model.py",
        "return graph, numbers, facts,",
        "return graph, facts,",
        "tracing/test_cache.py::test_a_changed_closure_or_constant_never_gets_an_old_entry",
    ),
    "arms that leak are kept apart": Fault(
        "modeling/proofs/taint.py",
        "return jnp.array([*each, of_keys.any()]).any()",
        "return jnp.array(False)",
        "modeling/test_reductions.py::test_arms_are_collapsed_apart_only_where_they_are_independent",
    ),
    "totals lose their shares": Fault(
        "modeling/derived/weighting.py",
        "behind.weight * share",
        "behind.weight",
        "inputs/test_occasions.py::test_arviz_shows_the_weights",
    ),
    "a Poisson prior takes a scale": Fault(
        "models/basic.py",
        "dist.Gamma(prior_shape, prior_rate)",
        "dist.Gamma(prior_shape, 1 / prior_rate)",
        "modeling/test_models.py::test_a_poisson_prior_has_its_shape_and_rate_and_the_jacobian_of_its_logarithm",
    ),
    "ties go to the last arm": Fault(
        "numerics/argmax.py",
        "(lottery << 32) | position",
        "position",
        "policies/test_policies.py::test_greedy_policies",
    ),
    "small Gamma shapes are drawn large": Fault(
        "numerics/gamma.py",
        "jnp.where(shape < 1, log_uniform / shape, log_factor)",
        "log_factor",
        "numerics/test_numerics.py::test_tiny_beta_shapes_keep_their_mean",
    ),
    "doubly robust drops its weights": Fault(
        "offline/estimators.py",
        "predicted - weight * self.logger",
        "predicted - self.logger",
        "offline/test_offline.py::test_estimates_equal_those_of_open_bandit_pipeline",
    ),
    "missing support is never inferred": Fault(
        "offline/support.py",
        "ruled_out > MATERIAL or falls_short(_SURE)",
        "ruled_out > MATERIAL",
        "offline/test_intervals.py::test_missing_support_is_guessed_and_bounded",
    ),
    "an interval sees only the sample's spread": Fault(
        "offline/intervals.py",
        "sample.joined(extreme)",
        "sample.joined(sample.mean)",
        "offline/test_intervals.py::test_a_rate_has_the_interval_of_clopper_and_pearson",
    ),
    "an agent is judged on what it has learnt": Fault(
        "offline/learnt_rows.py",
        "if past and _among_past",
        "if False and _among_past",
        "offline/test_learnt_rows.py::test_an_agent_is_refused_on_what_it_was_given",
    ),
    "replay tests uniformity in the file's order": Fault(
        "offline/randomisation.py",
        "np.array_split(order, _PARTS)",
        "np.array_split(np.sort(order), _PARTS)",
        "offline/test_offline.py::test_a_replay_tests_uniformity_in_the_order_of_time",
    ),
    "folds see their own rows": Fault(
        "offline/per_arm.py",
        "(fold != number)",
        "(fold >= 0)",
        "agent/test_lift.py::test_no_row_is_predicted_from_its_own_reward",
    ),
    "replay counts every event": Fault(
        "offline/replay_loop.py",
        "powers(data.score[rows], hit, ",
        "powers(data.score[rows], hit | True, ",
        "offline/test_offline.py::test_updates_by_time_equal_updates_by_rows",
    ),
    "the regret band is drawn too low": Fault(
        "plots/simulation.py",
        "banded_line(ax, steps, mean, low, high,",
        "banded_line(ax, steps, mean, low, mean,",
        "simulation/test_simulation.py::test_summary_and_plot",
    ),
    "the floor is ignored": Fault(
        "policies/learner.py",
        "jnp.maximum(self.explore, EXPLORE",
        "jnp.maximum(0.0, EXPLORE",
        "policies/test_policies.py::test_greedy_policies",
    ),
    "a failed fit does not explore": Fault(
        "policies/learner.py",
        "EXPLORE_AFTER_FAILURE * state.failed",
        "0.0 * state.failed",
        "policies/test_policies.py::test_a_failed_fit_makes_half_the_decisions_at_random_and_never_says_stop",
    ),
    "late rows are not discounted": Fault(
        "policies/learner.py",
        "batch.weight * self.discount**age",
        "batch.weight + 0 * age",
        "policies/test_policies.py::test_a_discount_fades_wins_and_losses_alike_whenever_they_are_learnt",
    ),
    "the error is not shared out": Fault(
        "agent/reports/stopping.py",
        "float(rule.error) / arms",
        "float(rule.error)",
        "policies/test_stopping.py::test_the_error_is_shared_among_all_the_arms_there_have_been",
    ),
    "removed arms are not counted": Fault(
        "agent/reports/stopping.py",
        " + request.snapshot.setup.arms.active.count(False)",
        "",
        "policies/test_stopping.py::test_the_error_is_shared_among_all_the_arms_there_have_been",
    ),
    "rows are compared whatever the rival's chance": Fault(
        "evidence/moments.py",
        "share = rival / (own + rival)",
        "share = 0.5 + 0 * rival",
        "evidence/test_sums.py::test_totals_give_the_mantel_haenszel_difference",
    ),
    "a lift is not shifted": Fault(
        "evidence/lifts.py",
        "lifts += (low + high) / 2 - posterior.mean",
        "pass",
        "agent/test_like_for_like.py::test_a_season_makes_no_winner_and_hides_none",
    ),
    "the sample of contexts does not forget": Fault(
        "evidence/evidence.py",
        "sample = sample and sample.faded(float(setting.kept(self.step, self.time)))",
        "pass",
        "evidence/test_sums.py::test_the_sample_of_contexts_stands_for_the_rows_as_they_have_faded",
    ),
    "open decisions outvote the closed ones": Fault(
        "agent/reports/comparing.py",
        "if settled is not self.values and disagree(unmodelled, settled, self.values):",
        "if False:",
        "agent/test_like_for_like.py::test_the_arm_to_keep_does_not_rest_on_one_delay",
    ),
    "unanswered decisions are ignored": Fault(
        "evidence/unanswered.py",
        "if unanswered is None:",
        "if True:",
        "agent/test_like_for_like.py::test_unanswered_decisions_count_against_a_winner",
    ),
    "a name leaves the seed as it is": Fault(
        "agent/state/settings.py",
        "if name == DEFAULT_NAME:",
        "if True:",
        "agent/test_like_for_like.py::test_two_experiments_never_assign_alike",
    ),
    "optimism takes the minimum": Fault(
        "policies/thompson.py",
        "jnp.maximum(drawn, values.mean)",
        "jnp.minimum(drawn, values.mean)",
        "policies/test_policies.py::test_thompson_plays_an_arm_with_its_chance_of_being_best",
    ),
    "regret counts ineligible arms": Fault(
        "rounds/offers.py",
        "best = values.max() if",
        "best = value(self.rows).max() if",
        "policies/test_policies.py::test_the_best_arm_for_regret_is_an_eligible_one",
    ),
    "a box gives its worst corner": Fault(
        "sets/convex.py",
        "jnp.where(direction > 0, self.high, self.low)",
        "jnp.where(direction > 0, self.low, self.high)",
        "sets/test_sets.py::test_a_saturated_link_does_not_hide_the_best_corner",
    ),
    "a slate repeats an arm": Fault(
        "sets/slates.py",
        "free.at[best].set(False)",
        "free",
        "sets/test_sets.py::test_the_greedy_set_is_near_the_best",
    ),
    "no search starts from the reference": Fault(
        "inference/lazy/passes.py",
        "anew = start.swarm.patience < 0",
        "anew = start.swarm.patience < -1e9",
        "inference/test_search.py::test_tempering_finds_a_mode_that_no_step_in_one_latent_reaches",
    ),
    "jumps ignore Hastings's ratio": Fault(
        "inference/search/jumps.py",
        "new - height + log_odds",
        "new - height",
        "inference/test_search.py::test_the_modes_and_funnels_of_small_models_have_their_true_weights",
    ),
    "a frame has no Jacobian": Fault(
        "inference/lazy/frame.py",
        "return log_density(z) + log_det",
        "return log_density(z)",
        "inference/test_search.py::test_the_modes_and_funnels_of_small_models_have_their_true_weights",
    ),
    "a hierarchy's chains never leap": Fault(
        "inference/lazy/passes.py",
        "_LEAP = 3.0",
        "_LEAP = 0.0",
        "inference/test_search.py::test_the_modes_and_funnels_of_small_models_have_their_true_weights",
    ),
    "a far upper tail is not mirrored": Fault(
        "families/tails.py",
        "mirrors = fn.low > base.loc",
        "mirrors = fn.low > base.loc + 1e300",
        "modeling/test_values.py::test_a_truncated_normal_has_its_mean_and_density_far_in_either_tail",
    ),
    "saved columns are matched on one sign": Fault(
        "agent/saving/saved_summaries.py",
        "sameness.stretched(rows)",
        "rows",
        "modeling/test_hidden_differences.py::test_saved_columns_that_differ_only_in_sign_follow_a_reordered_model",
    ),
    "a visitor keeps an arm that has gone": Fault(
        "agent/serving/returning.py",
        "if record.retracted or not offered:",
        "if False:",
        "agent/test_identity.py::test_a_visitor_whose_arm_has_gone_gets_a_new_decision",
    ),
    "draws without a seed repeat": Fault(
        "fitting/stream.py",
        "self.used += 1",
        "self.used = 1",
        "fitting/test_streams.py::test_single_draws_follow_the_posterior",
    ),
    "random delays round down": Fault(
        "simulation/pending.py",
        "jnp.ceil(draw(",
        "jnp.floor(draw(",
        "simulation/test_simulation.py::test_a_fractional_delay_is_rounded_up",
    ),
    "intervals are too narrow": Fault(
        "simulation/result.py",
        "(1 + level) / 2",
        "level",
        "simulation/test_simulation.py::test_summary_and_plot",
    ),
    "a flag passes for an integer": Fault(
        "system/arguments.py",
        "    if isinstance(value, numbers.Real) and not isinstance(value, bool):\n        if isinstance(value, numbers.Integral):",
        "    if isinstance(value, numbers.Real):\n        if isinstance(value, numbers.Integral):",
        "system/test_arguments.py::test_anything_else_is_refused_by_name",
    ),
    "a trace's constants are not in its key": Fault(
        "tracing/content.py",
        "digest([content.digest.encode(), *traced.consts])",
        "digest([content.digest.encode()])",
        "tracing/test_cache.py::test_a_closure_is_known_by_its_trace",
    ),
    "a damaged entry is used": Fault(
        "tracing/cache/disk.py",
        "if checksum != _checksum(key, packed):",
        "if False:",
        "tracing/test_cache.py::test_a_damaged_entry_is_a_miss_and_is_mended",
    ),
    "a shared folder is trusted": Fault(
        "tracing/cache/disk.py",
        "return path if safe else None",
        "return path",
        "tracing/test_cache.py::test_what_others_can_write_to_is_not_used",
    ),
    "the processor is not in the key": Fault(
        "tracing/cache/platform.py",
        "(versions(), processor(), settings",
        "(versions(), settings",
        "tracing/test_cache.py::test_another_version_or_processor_never_gets_an_old_entry",
    ),
}


def is_noticed(name):
    fault = BREAKS[name]
    with tempfile.TemporaryDirectory() as folder:
        copy = pathlib.Path(folder)
        for part in ("ppl_bandits", "tests", "examples", "benchmarks"):
            shutil.copytree(ROOT / part, copy / part)
        shutil.copy(ROOT / "pyproject.toml", copy)
        path = copy / "ppl_bandits" / fault.file
        text = path.read_text("utf-8")
        assert text.count(fault.piece) == 1, f"{fault.file} no longer has {fault.piece!r} once"
        path.write_text(text.replace(fault.piece, fault.broken), "utf-8")
        command = [sys.executable, "-m", "pytest", "-qx", "--tb=no", f"tests/{fault.test}"]
        env = {"PPL_BANDITS_CACHE": str(ROOT / ".compiled")} | os.environ
        done = subprocess.run(
            command, cwd=copy, env=env, capture_output=True, text=True, check=False
        )
    noticed = f"FAILED tests/{fault.test}" in done.stdout
    print(f"{name}: {'noticed' if noticed else 'NOT NOTICED'}", flush=True)
    return noticed


if __name__ == "__main__":
    with ThreadPoolExecutor(min(os.cpu_count(), 8)) as pool:
        outcomes = list(pool.map(is_noticed, sys.argv[1:] or BREAKS))
    print(f"{sum(outcomes)} of {len(outcomes)} faults were noticed.")
    sys.exit(not all(outcomes))
