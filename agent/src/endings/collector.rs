//! The connection to an OpenTelemetry collector, as the standard variables describe it.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use hyper_rustls::HttpsConnectorBuilder;
use opentelemetry_http::hyper::HyperClient;
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SpanData, SpanExporter};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::complaints::Complaints;

#[derive(Debug)]
pub(super) struct Collector {
    exporter: opentelemetry_otlp::SpanExporter,
    /// Drives the connection, on a thread of its own: the front thread has no time for it.
    runtime: Handle,
    complaints: Mutex<Complaints>,
}

impl Collector {
    /// `None` unless the variables name an exporter or its endpoint.
    pub fn from_environment() -> Result<Option<Self>> {
        let (exporters, endpoint) = (variable("OTEL_TRACES_EXPORTER"), otlp_variable("ENDPOINT"));
        let disabled = variable("OTEL_SDK_DISABLED").is_some_and(|value| value == "true");
        match exporters.as_deref().or(endpoint.as_ref().and(Some("otlp"))) {
            _ if disabled => return Ok(None),
            None | Some("none") => return Ok(None),
            Some(names) => ensure!(
                names.split(',').any(|name| name.trim() == "otlp"),
                "OTEL_TRACES_EXPORTER is {names:?}, and the agent has only otlp"
            ),
        }

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let exporter = {
            let _entered = handle.enter();
            exporter(endpoint.as_deref())
        };
        // It may not be dropped on this thread, which is inside another runtime.
        let wanted = exporter.is_ok();
        let drive = move || wanted.then(|| runtime.block_on(std::future::pending::<()>()));
        std::thread::Builder::new().name("kvferry-spans".into()).spawn(drive)?;
        Ok(Some(Self { exporter: exporter?, runtime: handle, complaints: Mutex::default() }))
    }
}

/// The crate reads the other variables. It is told only what it needs to trust the system's CAs.
fn exporter(endpoint: Option<&str>) -> Result<opentelemetry_otlp::SpanExporter> {
    let builder = opentelemetry_otlp::SpanExporter::builder();
    let secure = endpoint.is_some_and(|endpoint| endpoint.starts_with("https:"));
    Ok(match otlp_variable("PROTOCOL").as_deref().unwrap_or("http/protobuf") {
        "grpc" if secure => {
            let tls = ClientTlsConfig::new().with_native_roots();
            builder.with_tonic().with_tls_config(tls).build()?
        }
        "http/protobuf" if secure => {
            let millis = otlp_variable("TIMEOUT").and_then(|millis| millis.parse().ok());
            let timeout = millis.map_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Duration::from_millis);
            #[allow(deprecated, reason = "as for the links between agents")]
            let provider = rustls::crypto::ring::default_provider();
            let tls = HttpsConnectorBuilder::new().with_provider_and_native_roots(provider)?;
            let client = HyperClient::new(tls.https_only().enable_http1().build(), timeout, None);
            builder.with_http().with_http_client(client).build()?
        }
        "grpc" | "http/protobuf" => builder.build()?,
        other => bail!("the OTLP protocol is {other:?}; give grpc or http/protobuf"),
    })
}

fn variable(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_lowercase()).filter(|value| !value.is_empty())
}

fn otlp_variable(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

impl SpanExporter for Collector {
    /// The batching thread calls this, and may wait.
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.runtime.block_on(self.exporter.export(batch)).inspect_err(|error| {
            if self.complaints.lock().is_due() {
                tracing::warn!(error = ?error.to_string(), "the collector has not taken some spans");
            }
        })
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}
