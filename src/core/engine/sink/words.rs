//! What a pull says to its sources.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use super::plan::{NewPull, Plan, Portion};
use crate::engine::Output;
use crate::geometry::{Layout, Shard};
use crate::wire::leg::{News, Payload, ReaderId, Request};
use crate::wire::local::Open;
use crate::wire::rider::{Fetch, Rider};
use crate::wire::ticket::digest;

/// Opens the leg for a portion. `agent` is the pulling worker's own.
pub(super) fn open(
    plan: &Plan,
    layout: &Layout,
    portion: &Portion,
    agent: SocketAddr,
    (seed, direct): (u64, bool),
) -> Open {
    let NewPull { tickets, tokens, offer_wait, reader, label, .. } = &plan.call;
    let rider = Rider {
        agent: Some(agent),
        label: label.clone(),
        reader: reader.clone(),
        offer_wait: *offer_wait,
        forms: layout.groups.iter().map(|group| group.form).collect(),
        context: (layout.context, layout.shard.tp_rank % layout.context.size),
        source_context: tickets[portion.ticket].address.context,
        continues_to: portion.handover.map(|handover| tokens.unwrap_or(handover)),
        fetch: None,
    };
    let specs = layout.groups.iter().map(|group| group.spec.clone());
    let request = Request {
        skip_tokens: portion.first_token,
        tokens: portion.handover.or(*tokens),
        specs: specs.chain([rider.to_spec()]).collect(),
        wants: portion.wants.clone(),
        on_device: layout.device.is_some(),
        direct,
        seed,
        ..bare_request(plan, portion.ticket)
    };
    wrap(plan, portion.ticket, &request)
}

/// Opens a leg for a piece of the attachment.
pub(super) fn fetch(plan: &Plan, ticket: usize, fetch: Fetch) -> Open {
    let (reader, label) = (plan.call.reader.clone(), plan.call.label.clone());
    let rider = Rider { reader, label, fetch: Some(fetch), ..Rider::default() };
    wrap(plan, ticket, &Request { specs: vec![rider.to_spec()], ..bare_request(plan, ticket) })
}

fn bare_request(plan: &Plan, ticket: usize) -> Request {
    Request {
        key: plan.call.tickets[ticket].key,
        fingerprint: plan.fingerprint(ticket).to_vec(),
        skip_tokens: 0,
        tokens: None,
        specs: Vec::new(),
        wants: Vec::new(),
        on_device: false,
        direct: false,
        seed: 0,
    }
}

fn wrap(plan: &Plan, ticket: usize, request: &Request) -> Open {
    Open {
        source: plan.call.tickets[ticket].address.pool,
        id: request.key.request(),
        priority: plan.call.priority,
        eager: false,
        direct: request.direct,
        request: if plan.is_new { Payload::of_version_3(request) } else { Payload::new(request) },
    }
}

/// Tells every source that this rank is done. One whose ticket is not among those `checked` compares the
/// fingerprints now, so that a stray ticket ends no other request's offer.
pub(super) fn release(
    plan: &Plan,
    rank: &Shard,
    checked: &BTreeSet<usize>,
    cancelled: bool,
    out: &mut Output,
) {
    let (reader, unwanted) = (ReaderId::new(plan.call.reader.as_deref()), plan.unwanted());
    for (index, ticket) in plan.call.tickets.chunks(1).enumerate() {
        let (rank, fingerprint) = (rank.clone(), || digest(plan.fingerprint(index)));
        if plan.is_new {
            let (unwanted, fingerprint) = (unwanted.clone(), fingerprint());
            let unneeded = !cancelled && !checked.contains(&index);
            out.notify(ticket, &News::Done { reader, rank, unwanted, fingerprint, unneeded });
            continue;
        }
        if !checked.contains(&index) {
            out.notify(ticket, &News::Expect { rank: rank.clone(), fingerprint: fingerprint() });
        }
        out.notify(ticket, &News::Release(rank));
    }
}
