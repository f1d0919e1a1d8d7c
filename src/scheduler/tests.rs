use super::{Decision::*, *};

const NOW: Timestamp = Timestamp::constant(1000, 0);

fn id(place: i64) -> TaskId {
    TaskId(uuid::Uuid::from_u128(place as u128))
}

fn gpus(gpus: u64) -> Amount {
    Amount { gpus, ..Amount::default() }
}

fn queue(needs: &[u64]) -> Scheduler {
    let mut scheduler = Scheduler::default();
    for (place, need) in (0..).zip(needs) {
        scheduler
            .set(id(place), Standing::Waits(Claim { place, need: gpus(*need), not_before: None, set_aside: false }));
    }
    scheduler
}

#[test]
fn nobody_overtakes_a_task_that_waits_for_room() {
    let (mut scheduler, capacity) = (queue(&[4, 8, 1]), Capacity::of([gpus(8)]));
    assert_eq!(scheduler.decide(&capacity, NOW), [Admit(id(0))]);
    assert_eq!(scheduler.decide(&capacity, NOW), []);
    scheduler.set(id(0), Standing::Absent);
    assert_eq!(scheduler.decide(&capacity, NOW), [Admit(id(1))]);
    scheduler.set(id(1), Standing::Absent);
    assert_eq!(scheduler.decide(&capacity, NOW), [Admit(id(2))]);
}

#[test]
fn a_task_that_fits_no_node_blocks_nobody_and_starts_when_one_appears() {
    let (mut scheduler, small) = (queue(&[8, 1]), Capacity::of([gpus(4)]));
    let excess = "it needs 8 GPUs, and the largest node has 4 GPUs".to_owned();
    assert_eq!(scheduler.decide(&small, NOW), [SetAside(id(0), excess), Admit(id(1))]);
    assert_eq!(scheduler.decide(&small, NOW), []);
    assert_eq!(scheduler.decide(&Capacity::of([gpus(4), gpus(8)]), NOW), [Restore(id(0)), Admit(id(0))]);
}

#[test]
fn a_task_that_backs_off_lets_others_pass_and_then_takes_its_old_place() {
    let (mut scheduler, capacity) = (queue(&[1, 1, 1]), Capacity::of([gpus(1)]));
    let later = Timestamp::constant(1010, 0);
    scheduler.set(id(0), Standing::Waits(Claim { place: 0, need: gpus(1), not_before: Some(later), set_aside: false }));
    assert_eq!(scheduler.decide(&capacity, NOW), [Admit(id(1))]);
    assert_eq!(scheduler.next_wake(), Some(later));
    scheduler.set(id(1), Standing::Absent);
    assert_eq!(scheduler.decide(&capacity, later), [Admit(id(0))]);
    assert_eq!(scheduler.next_wake(), None);
}

#[test]
fn a_cluster_that_lost_gpus_admits_no_gpu_work_but_still_other_work() {
    let mut scheduler = queue(&[0, 1]);
    scheduler.set(id(9), Standing::Holds(gpus(8)));
    assert_eq!(scheduler.decide(&Capacity::of([gpus(4)]), NOW), [Admit(id(0))]);
}

#[test]
fn a_task_that_was_set_aside_before_a_restart_is_told_when_it_fits() {
    let mut scheduler = Scheduler::default();
    scheduler.set(id(9), Standing::Holds(gpus(1)));
    for (place, need) in [(0, 8), (1, 16)] {
        scheduler.set(id(place), Standing::Waits(Claim { place, need: gpus(need), not_before: None, set_aside: true }));
    }
    assert_eq!(scheduler.decide(&Capacity::of([gpus(8)]), NOW), [Restore(id(0))]);
}
