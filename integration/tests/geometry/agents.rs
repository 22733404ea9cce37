//! Drawn cases through real clients, and real agents in processes of their own.

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;
use kvferry::{Advance, Client, Key, OfferEnd, OfferOptions, Path, Pool, PullOptions};
use kvferry_integration::{Agent, Identity, Node, PATIENCE};

use crate::case::{self, Call, Case, Reader};
use crate::model::pick;
use crate::reference::{self, Cache, Memory};

#[expect(dead_code, reason = "its `main` takes the default socket")]
#[path = "../../../examples/transfer.rs"]
mod example;

/// Long enough for a request to fill many host slots.
const LONGEST: usize = 4000;

#[test]
fn drawn_cases_cross_tls() {
    play(200..240, "tls", 2, &[Memory::Host]);
}

#[test]
fn drawn_cases_cross_plain() {
    play(240..280, "plain", 2, &[Memory::Host]);
}

#[test]
fn drawn_cases_cross_tcp() {
    play(0..40, "tcp", 2, &[Memory::Host]);
}

#[test]
fn drawn_cases_cross_quic() {
    play(40..80, "quic", 2, &[Memory::Host]);
}

#[test]
fn drawn_cases_pass_between_workers_of_one_agent() {
    play(80..120, "quic", 1, &[Memory::Host]);
}

#[test]
#[ignore = "needs a GPU"]
fn drawn_cases_pass_between_pools_on_a_gpu() {
    play(0..60, "tcp", 2, &[Memory::Device]);
    play(280..295, "tls", 2, &[Memory::Device]);
    play(60..80, "quic", 2, &[Memory::Device]);
    play(80..120, "quic", 1, &[Memory::Device]);
}

#[test]
#[ignore = "needs a GPU"]
fn drawn_cases_pass_between_host_and_gpu_pools() {
    let mixed = [Memory::Host, Memory::Device];
    play(120..150, "tcp", 2, &mixed);
    play(295..310, "plain", 2, &mixed);
    play(150..170, "quic", 2, &mixed);
    play(170..200, "quic", 1, &mixed);
}

#[test]
fn the_librarys_example_runs() {
    let agent = Agent::start(&Node::loopback(), &Identity::create(), "quic");
    example::transfer(agent.command.socket.as_ref()).unwrap();
}

/// Prefill is on the first agent and decode on the last. Each pool lies in one of `memories`.
fn play(seeds: Range<u64>, transport: &str, agents: usize, memories: &[Memory]) {
    let (node, identity) = (Node::loopback(), Identity::create());
    let agents: Vec<_> = (0..agents).map(|_| Agent::start(&node, &identity, transport)).collect();
    let workers = [&agents[0], agents.last().unwrap()]
        .map(|agent| [(); 2].map(|()| Client::connect_blocking(&agent.command.socket).unwrap()));
    let path = if agents.len() == 1 { Path::Local } else { Path::Staged };

    let mut moved = 0;
    case::for_each(seeds, LONGEST, |case| {
        let rng = &mut Rng::with_seed(case.seed);
        let [mut prefill, decode] = reference::caches(case, || pick(rng, memories));
        let pools = [(&prefill, &workers[0]), (&decode, &workers[1])].map(|(caches, clients)| {
            let register = |(cache, client): (&Cache, &Client)| {
                client.register_blocking(cache.planes(), cache.rank.options(&case.model)).unwrap()
            };
            caches.iter().zip(clients.iter().cycle()).map(register).collect()
        });
        transfer(case, &pools, &mut prefill, &decode, path);
        prefill.iter().chain(&decode).for_each(Cache::assert_right);
        moved += decode.iter().map(|cache| cache.expected_bytes).sum::<u64>();
    });

    let counted = agents.iter().map(Agent::wait_idle).last().unwrap().bytes_received;
    assert!(path == Path::Local || counted == moved, "{counted} bytes crossed for {moved}");
}

fn transfer(
    case: &Case,
    [sources, sinks]: &[Vec<Pool>; 2],
    prefill: &mut [Cache],
    decode: &[Cache],
    path: Path,
) {
    // A pull waits only so long for its offer unless it is told to, which a nameless one here is not.
    let (patient, key) = (case.readers[0].name.is_some(), Key::random());
    let mut calls: Vec<_> = case.calls.iter().collect();
    calls.sort_by_key(|call| patient || !matches!(call, Call::Offer { .. }));

    let (mut offers, mut pulls) = (BTreeMap::new(), Vec::new());
    for call in calls {
        match *call {
            Call::Offer { rank, ref blocks, ready, attaches } => {
                let Range { start, end } = case.prefill[rank].tokens;
                if ready {
                    prefill[rank].compute(end, case.prefill[rank].layers.len());
                }
                let options = OfferOptions::default()
                    .key(key)
                    .first_token(start)
                    .fingerprint(case.fingerprint(start))
                    .readers(case.readers.len())
                    .attachment(case.attachment_if(attaches))
                    .ready(ready)
                    .lease(PATIENCE);
                offers.insert(rank, sources[rank].offer(blocks.clone(), end, options).unwrap());
            }
            Call::Advance { rank, tokens, layers, ref tail, attaches } => {
                prefill[rank].compute(tokens, layers);
                let step = Advance::default().tokens(tokens).layers(layers).blocks(tail.clone());
                offers[&rank].advance(step.attachment(case.attachment_if(attaches))).unwrap();
            }
            Call::Pull { rank, ref tickets, tokens } => {
                let Reader { name, skip_layers } = case.reader(rank);
                let options = PullOptions::default()
                    .skip_tokens(case.decode[rank].tokens.start)
                    .skip_layers(skip_layers.iter().copied())
                    .fingerprints(case.fingerprints())
                    .timeout(PATIENCE);
                let options = tokens.into_iter().fold(options, PullOptions::tokens);
                let options =
                    name.iter().fold(options, |it, name| it.reader(name).offer_wait(PATIENCE));
                let tickets = tickets.iter().map(|&source| {
                    let first_token = case.prefill[source].tokens.start;
                    kvferry::ticket_from(&sources[source].address().unwrap(), &key, first_token)
                });
                let pull = sinks[rank].pull(tickets, case.decode[rank].blocks(), options);
                pulls.push((&decode[rank], pull.unwrap()));
            }
        }
    }
    for (cache, pull) in pulls {
        cache.assert_pulled(0..pull.wait_layers_blocking(1, None).unwrap().layers);
        let stats = pull.wait_blocking(None).unwrap();
        assert_eq!((stats.bytes, stats.tokens), (cache.expected_bytes, case.taken));
        assert!(stats.attachment == case.attachment_if(stats.sources > 0));
        assert!(stats.path == path || stats.sources == 0, "{stats:?}");
    }
    for offer in offers.values() {
        assert_eq!(offer.wait_blocking(None), Ok(OfferEnd::Released));
    }
}
