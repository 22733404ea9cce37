//! A pull's arguments, and what it asks of which ticket.

use std::time::Duration;

use crate::engine::check_duration;
use crate::error::{ErrorKind, Result, ensure};
use crate::geometry::{self, Blocks, Kind, Layout, Want};
use crate::limits;
use crate::wire::ticket::Ticket;
use crate::wire::transfer::{Label, check_name};

#[derive(Clone, Debug)]
pub struct NewPull {
    pub tickets: Vec<Ticket>,
    pub blocks: Blocks,
    pub tokens: Option<usize>,
    pub skip_tokens: usize,
    pub fingerprint: Vec<u8>,
    /// If the offers that start at later tokens have fingerprints of their own: one for each start.
    pub later_fingerprints: Vec<Vec<u8>>,
    pub timeout: Duration,
    pub offer_wait: Duration,
    pub priority: i8,
    pub reader: Option<String>,
    /// Numbered as in the model.
    pub skip_layers: Vec<u32>,
    pub skip_groups: Vec<usize>,
    pub label: Label,
}

impl Default for NewPull {
    fn default() -> Self {
        Self {
            tickets: Vec::new(),
            blocks: Blocks::from([]),
            tokens: None,
            skip_tokens: 0,
            fingerprint: Vec::new(),
            later_fingerprints: Vec::new(),
            timeout: limits::DEFAULT_WAIT,
            offer_wait: limits::OFFER_WAIT,
            priority: 0,
            reader: None,
            skip_layers: Vec::new(),
            skip_groups: Vec::new(),
            label: Label::default(),
        }
    }
}

/// A checked pull.
#[derive(Debug)]
pub(super) struct Plan {
    pub call: NewPull,
    /// For each of the pool's layers, whether it is pulled.
    pub wanted: Vec<bool>,
    /// Whether only libraries of version 3 can serve it.
    pub is_new: bool,
    /// The tokens at which the tickets' offers start, in order.
    starts: Vec<usize>,
}

/// What one leg asks for.
#[derive(Debug)]
pub(super) struct Portion {
    pub ticket: usize,
    pub wants: Vec<Want>,
    pub first_token: usize,
    /// Where the next offer takes over, if one does.
    pub handover: Option<usize>,
}

impl Plan {
    pub fn new(layout: &Layout, call: NewPull) -> Result<Self> {
        check_arguments(layout, &call)?;
        let mut starts: Vec<_> = call.tickets.iter().map(|ticket| ticket.first_token).collect();
        starts.sort_unstable();
        starts.dedup();
        let fingerprints = 1 + call.later_fingerprints.len();
        ensure!(
            fingerprints == 1 || fingerprints == starts.len(),
            InvalidArgument,
            "got {fingerprints} fingerprints for offers that start at the tokens {starts:?}; give one \
             for each start, or one for all"
        );

        let layers = layout.shard.layers.clone().zip(&layout.layers);
        let wanted = layers.map(|(number, layer)| {
            !call.skip_layers.contains(&number) && !call.skip_groups.contains(&layer.group)
        });
        let is_new = call.reader.is_some()
            || call.offer_wait != limits::OFFER_WAIT
            || !(call.skip_layers.is_empty() && call.skip_groups.is_empty())
            || starts != [0]
            || call.tickets.iter().any(|ticket| ticket.key.split().1)
            || layout.context.is_parallel()
            || layout.groups.iter().any(|group| group.needs_version_3());
        let plan = Self { wanted: wanted.collect(), call, is_new, starts };
        plan.check_models(layout)?;
        if let Some(tokens) = plan.call.tokens {
            plan.call.blocks.check_destination(
                layout,
                &plan.wanted,
                plan.call.skip_tokens..tokens,
            )?;
        }
        Ok(plan)
    }

    pub fn fingerprint(&self, ticket: usize) -> &[u8] {
        let earlier = self.starts.partition_point(|&it| it < self.call.tickets[ticket].first_token);
        let own = earlier.checked_sub(1).and_then(|at| self.call.later_fingerprints.get(at));
        own.unwrap_or(&self.call.fingerprint)
    }

    /// A bit for each of the model's layers that the reader never wants.
    pub fn unwanted(&self) -> Vec<u8> {
        let mut bits = Vec::new();
        for layer in self.call.skip_layers.iter().map(|&layer| layer as usize) {
            bits.resize(bits.len().max(layer / 8 + 1), 0);
            bits[layer / 8] |= 1 << (layer % 8);
        }
        bits
    }

    /// One for each leg, in the order of the sequence.
    pub fn portions(&self, layout: &Layout) -> Result<Vec<Portion>> {
        let NewPull { tickets, blocks, tokens, skip_tokens, reader, .. } = &self.call;
        let starts = self.needed_starts(layout)?;
        let mut portions = Vec::new();
        for (index, &start) in starts.iter().enumerate() {
            let own = (0..tickets.len()).filter(|&at| tickets[at].first_token == start);
            let origin = |at: usize| (&tickets[at].address.shard, tickets[at].address.context);
            let origins: Vec<_> = own.clone().map(origin).collect();
            let first_token = start.max(*skip_tokens).min(tokens.unwrap_or(usize::MAX));
            let handover = starts.get(index + 1).copied();
            // What is true only at the sequence's end comes from its last offer.
            let wanted = |layer: usize| {
                let kind = &layout.groups[layout.layers[layer].group].spec.kind;
                self.wanted[layer] && (handover.is_none() || kind.follows_tokens())
            };
            let routes = own.zip(geometry::route(layout, blocks, &origins, wanted)?);
            let needed = routes.filter(|(_, wants)| !wants.is_empty());
            portions.extend(needed.map(|(ticket, wants)| Portion {
                ticket,
                wants,
                first_token,
                handover,
            }));
        }
        // With no token to take, a reader still comes for the attachment, and any pull for a state.
        let takes_state =
            |it: &Portion| it.wants.iter().any(|want| layout.groups[want.group].moves_whole());
        portions.retain(|it| *tokens != Some(*skip_tokens) || reader.is_some() || takes_state(it));
        Ok(portions)
    }

    /// Those of the offers that hold the pull's tokens.
    fn needed_starts(&self, layout: &Layout) -> Result<&[usize]> {
        let NewPull { tokens, skip_tokens, .. } = self.call;
        let reached = self.starts.partition_point(|&start| start <= skip_tokens);
        ensure!(
            reached > 0 || tokens == Some(skip_tokens),
            TokenMismatch,
            "the first offer starts at token {}, and the pull needs those from {skip_tokens} on; skip \
             the others, or pass the tickets of an offer that has them",
            self.starts[0]
        );
        let needed = self.starts.partition_point(|&start| tokens.is_none_or(|end| start < end));
        let starts = &self.starts[reached.max(1) - 1..needed.max(reached).max(1)];
        let simple = layout.groups.iter().all(|group| group.spec.kind == Kind::Full);
        ensure!(
            starts.len() == 1 || tokens.is_some() || (simple && !layout.context.is_split()),
            InvalidArgument,
            "what this pool takes from each of several offers depends on the sequence's length, as it \
             has windows, states or split ranks; give tokens"
        );
        Ok(starts)
    }

    /// Two models may differ only by layers that the reader never wants, such as a draft model's.
    fn check_models(&self, layout: &Layout) -> Result<()> {
        let own = layout.shard.total_layers;
        for theirs in self.call.tickets.iter().map(|ticket| ticket.address.shard.total_layers) {
            ensure!(
                (own.min(theirs)..own.max(theirs)).all(|it| self.call.skip_layers.contains(&it)),
                PoolMismatch,
                "a ticket is for a model of {theirs} layers and this pool for one of {own}; both \
                 workers must run the same model, and each pipeline stage must give total_layers. \
                 Name layers that only one side has in skip_layers"
            );
        }
        Ok(())
    }
}

fn check_arguments(layout: &Layout, call: &NewPull) -> Result<()> {
    let NewPull { tokens, skip_tokens, skip_layers, skip_groups, .. } = call;
    check_duration("timeout", call.timeout)?;
    if !call.offer_wait.is_zero() {
        check_duration("offer_wait", call.offer_wait)?;
    }
    call.label.check()?;
    check_name("reader", call.reader.as_deref())?;
    ensure!(!call.tickets.is_empty(), InvalidTicket, "pass at least one ticket");
    if let Some(layer) = layout.read_only {
        let why = format!("layer {layer} of this pool is read-only, so a pull cannot write it");
        return Err(ErrorKind::InvalidLayout.because(why));
    }
    call.blocks.check(layout)?;
    if let Some(tokens) = tokens {
        ensure!(
            skip_tokens <= tokens,
            InvalidArgument,
            "skip_tokens is {skip_tokens}, past the {tokens} tokens of the pull"
        );
    }
    let (layers, groups) = (limits::LAYERS, layout.groups.len());
    ensure!(
        skip_layers.len() <= layers as usize && skip_layers.iter().all(|&layer| layer < layers),
        InvalidArgument,
        "skip_layers must name each layer once, by its number in a model of at most {layers}"
    );
    ensure!(
        skip_groups.len() <= groups && skip_groups.iter().all(|&group| group < groups),
        InvalidArgument,
        "skip_groups must name each group once, by its index among this pool's {groups}"
    );
    Ok(())
}
