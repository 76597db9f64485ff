//! What the loads of a running batch are waiting for. `_nesting.py` says why that matters.

use pyo3::prelude::*;

use crate::batcher::lane::{Departed, Lane, is_held};
use crate::load::state::Load;
use crate::load::waits::Waits;

/// Each lane that `run` waits for: with the serial number of a batch that has left it, or with
/// `None` for its queue. A pair may come more than once.
#[pyfunction]
#[pyo3(signature = (run, /))]
pub fn blockers<'py>(run: &Bound<'py, Waits>) -> Vec<(Bound<'py, Lane>, Option<u32>)> {
    let mut loads = Vec::new();
    run.get().find_map(|load| {
        loads.extend(load.bind(run.py()).cast::<Load>().ok().cloned());
        None::<()>
    });
    let mut found: Vec<(Bound<'py, Lane>, Option<u32>)> = Vec::new();
    for load in &loads {
        let Some(lane) = Lane::of(load) else { continue };
        let queued = lane.get().holds(load).then_some(None);
        let carriers = load.get().state.locked().whereabouts.carriers.clone();
        for place in carriers.into_iter().map(Some).chain(queued) {
            if !found.last().is_some_and(|(other, at)| other.is(&lane) && *at == place) {
                found.push((lane.clone(), place));
            }
        }
    }
    found
}

/// Takes a due batch of this lane that `run` has a load in.
pub fn take_awaited(lane: &Bound<'_, Lane>, run: &Waits) -> Option<Departed> {
    let this = lane.get();
    run.find_map(|load| {
        let load = load.bind(lane.py()).cast::<Load>().ok()?;
        // `holds` would take the tickets of another lane for stale ones.
        if !Lane::serves(lane, load) || !this.holds(load) {
            return None;
        }
        let state = load.get().state.locked();
        let mut queue = this.queue.locked();
        state.whereabouts.tickets.iter().rev().find_map(|&ticket| {
            is_held(&queue, ticket, load)
                .then(|| this.depart(lane.py(), &mut queue, Some(ticket)))
                .flatten()
        })
    })
}
