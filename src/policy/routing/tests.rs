//! Tests the choice of a replica, and which replicas stay in the pool.

use super::*;

const NEXT: u64 = 1000;

const RULE: RoutingRule = RoutingRule {
    slow_start: Duration::from_secs(40),
    stagger: Duration::from_secs(5),
    spare_at: 4,
};

fn router(spares: &[bool], up_at_start: usize) -> Router {
    let mut router = Router::new(RULE, spares.iter().copied());
    (0..up_at_start).for_each(|replica| router.warmed(replica));
    (up_at_start..spares.len()).for_each(|replica| router.lost(replica));
    router
}

/// Counts how many of 100 executions each replica gets, when they are sent one at a time.
fn shares(router: &mut Router, at_s: u64, demand: u64) -> Vec<u64> {
    let mut shares = vec![0; router.replicas.len()];
    for _ in 0..100 {
        let replica = router.pick(Time::from_secs(at_s), NEXT, demand, None, 0).unwrap();
        router.release(replica, NEXT, Time::from_secs(at_s), Finding::Completed);
        shares[replica] += 1;
    }
    shares
}

#[test]
fn the_least_loaded_is_chosen_and_none_that_is_down() {
    let mut router = router(&[false; 3], 2);
    let picks = [0, 1, 2, 3].map(|id| router.pick(Time::ZERO, id, 0, None, 0).unwrap());
    assert_eq!(picks, [0, 1, 0, 1]);
    [1, 3].into_iter().for_each(|id| router.release(1, id, Time::ZERO, Finding::Completed));
    assert_eq!([4, 5].map(|id| router.pick(Time::ZERO, id, 0, None, 0)), [Some(1); 2]);
    (0..2).for_each(|replica| router.lost(replica));
    assert_eq!(router.pick(Time::ZERO, 6, 0, None, 0), None);
}

#[test]
fn a_newcomers_share_grows_even_though_it_is_the_least_loaded() {
    let mut router = router(&[false; 2], 1);
    router.pick(Time::ZERO, 0, 0, None, 0);
    router.warmed(1);
    let grown = [0, 10, 20, 30].map(|at_s| shares(&mut router, at_s, 0)[1]);
    assert_eq!(grown, [0, 20, 34, 43]);
    router.release(0, 0, Time::from_secs(30), Finding::Completed);
    assert_eq!(shares(&mut router, 40, 0), [50, 50]);
}

#[test]
fn newcomers_join_one_at_a_time_but_the_first_does_not_wait() {
    let mut router = router(&[false; 3], 0);
    (0..3).for_each(|replica| router.warmed(replica));
    let serving = [0, 4, 5, 9, 10].map(|at_s| {
        shares(&mut router, at_s, 0);
        router.serving().count()
    });
    assert_eq!(serving, [1, 1, 2, 2, 3]);
}

#[test]
fn a_spare_serves_past_the_threshold_or_alone_and_rests_again() {
    let mut router = router(&[false, true], 2);
    assert_eq!(shares(&mut router, 0, 4), [100, 0]);
    assert_eq!(shares(&mut router, 1, 5), [50, 50]);
    assert_eq!(shares(&mut router, 60, 4), [50, 50]);
    assert_eq!(shares(&mut router, 61, 4), [100, 0]);
    router.lost(0);
    assert_eq!(shares(&mut router, 62, 0), [0, 100]);
    assert_eq!(shares(&mut router, 600, 0), [0, 100]);
}

#[test]
fn round_robin_ignores_the_load() {
    let mut router = Router::all_serving(3).by(Route::RoundRobin);
    let mut pick = |id| {
        let replica = router.pick(Time::ZERO, id, 0, None, 0).unwrap();
        // Only the first replica ends its work, so it would be the least loaded.
        (replica == 0).then(|| router.release(0, id, Time::ZERO, Finding::Completed));
        replica
    };
    assert_eq!([0, 1, 2, 3, 4, 5].map(&mut pick), [0, 1, 2, 0, 1, 2]);
}

#[test]
fn a_prefix_keeps_its_replica_and_only_the_prefixes_of_a_lost_one_move() {
    let mut router = Router::all_serving(3).by(Route::Prefix);
    let homes = |router: &mut Router| -> Vec<_> {
        (0..300).map(|key| router.pick(Time::ZERO, key, 0, None, key).unwrap()).collect()
    };
    let before = homes(&mut router);
    assert_eq!(homes(&mut router), before);
    for replica in 0..3 {
        assert!((75..=125).contains(&before.iter().filter(|&&home| home == replica).count()));
    }
    router.lost(1);
    let after = homes(&mut router);
    assert!(before.iter().zip(after).all(|(&old, new)| new != 1 && (old == 1 || new == old)));
}
