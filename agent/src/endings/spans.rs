//! An OpenTelemetry span for each transfer, under its caller's trace.

use std::collections::HashMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use kvferry_core::wire::transfer::{Side, Transfer};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanKind, Status, Tracer, TracerProvider};
use opentelemetry::{Key, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};

use super::Told;
use super::collector::Collector;
use crate::protocol::Ending;

/// How long an agent that is leaving waits for its collector.
const LAST_EXPORT: Duration = Duration::from_secs(1);

pub(super) struct Spans {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

impl Spans {
    /// `None` unless the `OTEL_*` variables ask for spans.
    pub fn from_environment() -> Result<Option<Self>> {
        let Some(collector) = Collector::from_environment()? else { return Ok(None) };
        let mut resource = Resource::builder().build();
        let name = resource.get(&Key::new("service.name"));
        if name.is_none_or(|name| name.as_str().starts_with("unknown_service")) {
            resource = Resource::builder().with_service_name("kvferry").build();
        }
        // Spans wait in a bounded queue, so a slow collector costs spans and never time.
        let provider =
            SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(collector);
        let provider = provider.build();
        Ok(Some(Self { tracer: provider.tracer("kvferry"), provider }))
    }

    pub fn record(&self, Told { ending, transport, error }: &Told<'_>) {
        let Ending { pid, transfer, outcome } = ending;
        let Transfer { side, key, label, peer_request_id, reader, peer, times, .. } = transfer;
        let end = SystemTime::now();
        let before = |time| end.checked_sub(time).unwrap_or(UNIX_EPOCH).max(UNIX_EPOCH);

        let texts = [
            ("kvferry.request_id", label.request_id.clone()),
            ("kvferry.peer_request_id", peer_request_id.clone()),
            ("kvferry.reader", reader.clone()),
            ("kvferry.request", Some(key.to_string())),
            ("kvferry.peer", peer.map(|peer| peer.to_string())),
            ("kvferry.transport", transport.clone()),
            ("kvferry.outcome", Some(outcome.name())),
        ];
        let numbers = [
            ("kvferry.bytes", Some(transfer.bytes)),
            ("kvferry.total_bytes", transfer.total_bytes),
            ("kvferry.pid", pid.map(u64::from)),
        ];
        let seconds = [
            ("kvferry.meeting_seconds", times.meeting),
            ("kvferry.waiting_seconds", times.waiting),
            ("kvferry.moving_seconds", times.moving),
        ];
        let attributes = (texts.into_iter().filter_map(|(key, it)| Some(KeyValue::new(key, it?))))
            .chain(numbers.into_iter().filter_map(|(key, it)| Some(KeyValue::new(key, it? as i64))))
            .chain(seconds.map(|(key, time)| KeyValue::new(key, time.as_secs_f64())));

        let headers = label.traceparent.iter().map(|it| ("traceparent".to_owned(), it.clone()));
        let parent = TraceContextPropagator::new().extract(&headers.collect::<HashMap<_, _>>());
        let kind = match side {
            Side::Pull => SpanKind::Client,
            Side::Send => SpanKind::Server,
            Side::Offer => SpanKind::Internal,
        };
        let mut span = (self.tracer.span_builder(format!("kvferry.{}", side.name())))
            .with_kind(kind)
            .with_start_time(before(times.total()))
            .with_attributes(attributes)
            .start_with_context(&self.tracer, &parent);
        if outcome.is_failure() {
            span.set_status(Status::error(error.clone().unwrap_or_else(|| outcome.name())));
        }
        span.end_with_timestamp(end);
    }

    pub fn finish(self) {
        if let Err(error) = self.provider.shutdown_with_timeout(LAST_EXPORT) {
            tracing::warn!(error = ?error.to_string(), "the last spans were not exported");
        }
    }
}
