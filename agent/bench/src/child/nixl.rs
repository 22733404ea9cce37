//! NIXL alone: the pool registered once, and one descriptor for each run.
//!
//! Only the post and the polls are timed. The request is built beforehand, which is better for NIXL
//! than prepared descriptor lists, as those leave `make_xfer_req` on the request's path.
//!
//! A setting is a list of words. `progress=thread` has NIXL's progress thread sleep until there is
//! work, `progress=spin` has it spin as it does by default, and `progress=poll` has no thread, but a
//! passive side that polls during transfers. Any other `name=value` is a parameter of the UCX backend.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use kvferry::{MemoryDescriptor, NixlDescriptor, register_with_nixl};
use nixl_sys::{Agent, AgentConfig, NotificationMap, XferDescList, XferOp, XferRequest};
use serde_json::Value;

use super::answer;
use crate::memory::Memory;
use crate::protocol::{Abilities, Moved, ToMover, now};
use crate::shape::Run;

const SETTINGS: [&str; 4] = [
    "progress=thread",
    "progress=poll",
    "progress=thread engine_config=TCP_TX_SEG_SIZE=256k,TCP_RX_SEG_SIZE=256k",
    "progress=poll engine_config=TCP_TX_SEG_SIZE=256k,TCP_RX_SEG_SIZE=256k",
];
/// NIXL has no timeout of its own.
const PATIENCE_SECONDS: f64 = 60.0;

#[derive(Default)]
pub struct Nixl {
    prepared: Option<(Agent, XferRequest, usize)>,
    polling: Option<(Agent, NotificationMap)>,
    endpoints: HashMap<String, Endpoint>,
}

struct Endpoint {
    _registered: Arc<dyn MemoryDescriptor>,
    local: NixlDescriptor,
    agent: Agent,
    polls: bool,
    /// The other side's name, and the address of its memory.
    remote: (String, usize),
}

impl Nixl {
    pub fn handle(&mut self, request: ToMover, memory: &Memory) -> Result<Value> {
        match request {
            ToMover::Hello => {
                kvferry::storage::load_nixl()?;
                let (pid, settings) =
                    (std::process::id() as i32, SETTINGS.map(String::from).into());
                return answer(Abilities { pid, settings, moves_pages: true });
            }
            ToMover::Open { setting, .. } => {
                let endpoint = Endpoint::open(&setting, memory)?;
                let card = (endpoint.agent.get_local_md()?, endpoint.local.addr);
                self.endpoints.insert(setting, endpoint);
                return answer(card);
            }
            ToMover::Connect { setting, card } => {
                let (metadata, address): (Vec<u8>, usize) = serde_json::from_value(card)?;
                let endpoint = self.endpoint(&setting)?;
                endpoint.remote = (endpoint.agent.load_remote_md(&metadata)?, address);
            }
            ToMover::Prepare { setting, write, runs } => {
                let endpoint = self.endpoint(&setting)?;
                let bytes = runs.iter().map(|run| run.2).sum();
                self.prepared =
                    Some((endpoint.agent.clone(), endpoint.request(write, &runs)?, bytes));
            }
            ToMover::Serve { setting } => {
                let endpoint = self.endpoint(&setting)?;
                if endpoint.polls {
                    self.polling = Some((endpoint.agent.clone(), NotificationMap::new()?));
                }
            }
            ToMover::Go => return answer(self.go()?),
            ToMover::Rest => self.polling = None,
        }
        answer(())
    }

    /// Drives the passive side, and says whether it needs driving.
    pub fn progress(&mut self) -> Result<bool> {
        let Some((agent, notifications)) = &mut self.polling else { return Ok(false) };
        agent.get_notifications(notifications, None)?;
        Ok(true)
    }

    fn endpoint(&mut self, setting: &str) -> Result<&mut Endpoint> {
        self.endpoints.get_mut(setting).context("the setting is not open")
    }

    fn go(&self) -> Result<Moved> {
        let (agent, request, bytes) = self.prepared.as_ref().context("nothing is prepared")?;
        let began = now();
        let mut running = agent.post_xfer_req(request, None)?;
        while running {
            ensure!(now() - began < PATIENCE_SECONDS, "no result within {PATIENCE_SECONDS} s");
            running = !agent.get_xfer_status(request)?.is_success();
        }
        Ok(Moved { seconds: now() - began, bytes: *bytes, other_cpu: 0.0 })
    }
}

impl Endpoint {
    fn open(setting: &str, memory: &Memory) -> Result<Self> {
        let words = setting.split_whitespace().map(|word| {
            word.split_once('=').with_context(|| format!("{word:?} is not of the form name=value"))
        });
        let mut words = words.collect::<Result<HashMap<_, _>>>()?;
        let (enable_prog_thread, pthr_delay_us) = match words.remove("progress") {
            None | Some("thread") => (true, 100_000),
            Some("spin") => (true, 0),
            Some("poll") => (false, 0),
            Some(other) => bail!("progress is thread, spin or poll, not {other:?}"),
        };
        let config = AgentConfig { enable_prog_thread, pthr_delay_us, ..AgentConfig::default() };
        let agent = Agent::new_configured(&format!("bench-{:x}", fastrand::u64(..)), &config)?;
        let (_, mut parameters) = agent.get_plugin_params("UCX")?;
        words.into_iter().try_for_each(|(name, value)| parameters.set(name, value))?;
        agent.create_backend("UCX", &parameters).context("UCX did not start")?;
        let registered: Arc<dyn MemoryDescriptor> = match memory.clone() {
            Memory::Host(storage) => Arc::new(register_with_nixl(storage, &agent, None)?),
            Memory::Device(storage) => {
                kvferry_core::cuda::context(storage.device())?;
                Arc::new(register_with_nixl(storage, &agent, None)?)
            }
        };
        let local = registered.nixl_descriptor().expect("it is registered");
        let (polls, remote) = (!enable_prog_thread, Default::default());
        Ok(Self { _registered: registered, local, agent, polls, remote })
    }

    fn request(&self, write: bool, runs: &[Run]) -> Result<XferRequest> {
        let NixlDescriptor { addr, mem_type, device_id, .. } = self.local;
        let mut local = XferDescList::new(mem_type.into())?;
        let mut remote = XferDescList::new(mem_type.into())?;
        for &(source, sink, len) in runs {
            let (here, there) = if write { (source, sink) } else { (sink, source) };
            local.add_desc(addr as usize + here, len, device_id);
            remote.add_desc(self.remote.1 + there, len, device_id);
        }
        let operation = if write { XferOp::Write } else { XferOp::Read };
        Ok(self.agent.create_xfer_req(operation, &local, &remote, &self.remote.0, None)?)
    }
}
