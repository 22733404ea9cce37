//! Whether an offer can give a peer's request what it asks for.

use super::asked::Asked;
use super::offer::Offer;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::geometry::{Form, Passage, Seat, Stretch, Want};

/// Checks the request, and says what will pass between the two ranks.
pub(super) fn agree(offer: &Offer, asked: &Asked) -> Result<Passage> {
    let (Asked { request, rider, .. }, layout) = (asked, &offer.sequence.layout);
    if asked.is_old && (offer.has_attachment() || layout.context.is_parallel()) {
        return Err(too_old("an attachment or context-parallel ranks"));
    }
    ensure!(
        rider.source_context == layout.context,
        InvalidTicket,
        "the ticket does not say how its pool's context-parallel ranks divide tokens; pass on the \
         pool's address in its printed form"
    );
    let stretch = stretch(offer, asked)?;
    request.wants.iter().try_for_each(|want| check_want(offer, asked, want, &stretch))?;
    let (context, rank) = rider.context;
    let other = Seat { context, rank, tokens: stretch.end };
    Ok(Passage { stretch, own: layout.seat(offer.tokens), other })
}

pub(super) fn too_old(feature: &str) -> Error {
    ErrorKind::Incompatible.because(format!(
        "the offer has {feature}, which the pulling worker's kvferry library is too old for; upgrade it"
    ))
}

fn stretch(offer: &Offer, Asked { request, rider, .. }: &Asked) -> Result<Stretch> {
    let (first, offered) = (offer.first_token, offer.tokens);
    let (start, stop) = (request.skip_tokens, request.tokens.unwrap_or(offered));
    ensure!(
        rider.continues_to.is_none() || stop == offered,
        TokenMismatch,
        "one offer ends at token {offered} and the next starts at {stop}, so they {}; each must start \
         where the one before it ends",
        if offered < stop { "leave a gap" } else { "overlap" }
    );
    ensure!(
        stop <= offered && start <= stop,
        TokenMismatch,
        "the offer has {offered} tokens, fewer than the {} that the pull takes or skips",
        stop.max(start)
    );
    ensure!(
        first <= start || start == stop,
        TokenMismatch,
        "the offer starts at token {first}, and the pull needs those from {start} on; skip the \
         others, or pass the tickets of an offer that has them"
    );
    Ok(Stretch { tokens: start..stop, end: rider.continues_to.unwrap_or(stop) })
}

fn check_want(offer: &Offer, asked: &Asked, want: &Want, stretch: &Stretch) -> Result<()> {
    let (layout, layer) = (&offer.sequence.layout, want.layer);
    let held = layout.layers.get(layer.wrapping_sub(layout.shard.layers.start) as usize);
    let (Some(held), Some(wanted)) = (held, asked.request.specs.get(want.group)) else {
        let why = format!("layer {layer} was asked of a pool that does not hold it");
        return Err(ErrorKind::Protocol.because(why));
    };
    let group = &layout.groups[held.group];
    if asked.is_old && group.needs_version_3() {
        return Err(too_old("a compressed, circular, replicated or recurrent cache"));
    }
    group.spec.check_equal(wanted, layer)?;
    let form = asked.rider.forms.get(want.group).copied().unwrap_or(Form::usual(&wanted.kind));
    let parallel = layout.context.is_parallel() || asked.rider.context.0.is_parallel();
    group.form.check_equal(form, layer, parallel)?;

    let (Stretch { tokens, end }, offered) = (stretch, offer.tokens);
    ensure!(
        wanted.kind.follows_tokens() || (tokens.end, *end) == (offered, offered),
        TokenMismatch,
        "layer {layer} holds only its state after {offered} tokens, so a pull cannot stop at {end}"
    );
    if !tokens.is_empty() {
        let per_entry = group.tokens_per_entry();
        group.check_start("skip_tokens", tokens.start)?;
        ensure!(
            tokens.end == offered || tokens.end.is_multiple_of(per_entry),
            TokenMismatch,
            "layer {layer} keeps one entry for {per_entry} tokens, so the one at token {} holds later \
             tokens too, and a part of an entry cannot be moved; stop at {}, or at the offer's end",
            tokens.end,
            tokens.end / per_entry * per_entry
        );
    }
    Ok(())
}
