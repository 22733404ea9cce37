//! Registration with the real NIXL, which `need_nixl` in scripts/lib/setup.sh installs.

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry::nixl_sys::{Agent, AgentConfig, XferDescList, XferOp};
use kvferry::storage::load_nixl;
use kvferry::{
    DeviceStorage, HostOptions, HostStorage, MemType, MemoryDescriptor, NixlDescriptor,
    PinnedStorage, StorageError, register_with_nixl,
};
use libloading::os::unix::{Library, RTLD_NOW};

use crate::fork::{assert_forked, in_child};
use crate::{MIB, alone, mappings, random_bytes};

/// UCX listens on every interface unless it is told not to.
const LOOPBACK: &[(&str, &str)] = &[("UCX_NET_DEVICES", "lo"), ("UCX_TLS", "tcp,cuda_copy")];

fn agent(name: &str) -> Agent {
    load_nixl().unwrap();
    let config = AgentConfig { pthr_delay_us: 100_000, ..AgentConfig::default() };
    let agent = Agent::new_configured(name, &config).unwrap();
    agent.create_backend("UCX", &agent.get_plugin_params("UCX").unwrap().1).unwrap();
    agent
}

fn list<'a>(range: NixlDescriptor) -> XferDescList<'a> {
    let mut list = XferDescList::new(range.mem_type.into()).unwrap();
    list.add_desc(range.addr as usize, range.size, range.device_id);
    list
}

fn write(from: (&Agent, NixlDescriptor), to: (&Agent, NixlDescriptor)) -> Result<(), String> {
    let (agent, source, target) = (from.0, list(from.1), list(to.1));
    let peer = agent.load_remote_md(&to.0.get_local_md().unwrap()).unwrap();
    let request = agent.create_xfer_req(XferOp::Write, &source, &target, &peer, None);
    let request = request.map_err(|error| error.to_string())?;
    agent.post_xfer_req(&request, None).unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    while !agent.get_xfer_status(&request).unwrap().is_success() {
        assert!(Instant::now() < deadline, "the write did not end");
        std::thread::yield_now();
    }
    Ok(())
}

#[test]
fn nixl_moves_bytes_between_registered_storages_until_one_is_deregistered() {
    alone(LOOPBACK, || {
        let (a, b, sent) = (agent("a"), agent("b"), random_bytes(MIB));
        let source =
            register_with_nixl(Arc::new(HostStorage::new(MIB).unwrap()), &a, None).unwrap();
        let target = register_with_nixl(PinnedStorage::new(MIB).unwrap(), &b, None).unwrap();
        let (from, to) = (source.nixl_descriptor().unwrap(), target.nixl_descriptor().unwrap());
        assert_eq!((to.addr as usize, to.size, to.mem_type), (target.addr(), MIB, MemType::Dram));

        source.storage().write_at(0, &sent).unwrap();
        write((&a, from), (&b, to)).unwrap();
        let mut received = vec![0; MIB];
        target.storage().read_at(0, &mut received).unwrap();
        assert!(received == sent);

        let _still_allocated = source.into_storage();
        assert!(write((&a, from), (&b, to)).is_err());
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_storage_registers_as_vram_and_nixl_writes_to_it() {
    alone(&[LOOPBACK, &[("UCX_MEMTYPE_CACHE", "n"), ("UCX_RCACHE_ENABLE", "n")]].concat(), || {
        kvferry_core::cuda::context(0).unwrap();
        let (a, b, sent) = (agent("a"), agent("b"), random_bytes(MIB));
        let source = register_with_nixl(DeviceStorage::new(MIB, 0).unwrap(), &a, None).unwrap();
        let target = register_with_nixl(DeviceStorage::new(MIB, 0).unwrap(), &b, None).unwrap();
        let (from, to) = (source.nixl_descriptor().unwrap(), target.nixl_descriptor().unwrap());
        assert_eq!(to.mem_type, MemType::Vram);

        source.storage().write_at(0, &sent).unwrap();
        write((&a, from), (&b, to)).unwrap();
        let mut received = vec![0; MIB];
        target.storage().read_at(0, &mut received).unwrap();
        assert!(received == sent);
    });
}

#[test]
fn an_agent_with_no_backend_refuses_to_register() {
    alone(LOOPBACK, || {
        load_nixl().unwrap();
        let agent = Agent::new("bare").unwrap();
        let outcome = register_with_nixl(HostStorage::new(MIB).unwrap(), &agent, None);
        assert!(matches!(outcome, Err(StorageError::Registration { .. })));
    });
}

#[test]
fn ten_thousand_cycles_leave_mappings_descriptors_and_registrations_flat() {
    alone(LOOPBACK, || {
        let agent = agent("cycles");
        let shareable = HostOptions::default().shareable(true).numa_node(Some(0));
        let cycle = |n: usize| match (n % 3, 4096 * (1 + n % 7)) {
            (0, len) => {
                drop(register_with_nixl(HostStorage::new(len).unwrap(), &agent, None).unwrap())
            }
            (1, len) => {
                drop(register_with_nixl(PinnedStorage::new(len).unwrap(), &agent, None).unwrap())
            }
            (_, len) => {
                let storage = HostStorage::with_options(len, &shareable).unwrap();
                drop(register_with_nixl(storage, &agent, None).unwrap());
            }
        };
        let held = || {
            let descriptors = fs::read_dir("/proc/self/fd").unwrap().count();
            (mappings(), (descriptors, agent.get_local_md().unwrap().len()))
        };
        (0..100).for_each(cycle);
        let before = held();
        (0..10_000).for_each(cycle);
        let after = held();
        assert_eq!(after.1, before.1);
        // The C library may keep one more thread stack and one more arena, of two mappings each.
        assert!(after.0 <= before.0 + 4, "{before:?} became {after:?}");
    });
}

#[test]
fn a_wrong_nixl_folder_is_an_error_that_says_how_to_install() {
    alone(&[("KVFERRY_NIXL_DIR", "/no/such folder")], || {
        let message = load_nixl().unwrap_err().to_string();
        assert!(
            message.contains("/no/such folder") && message.contains("pip install"),
            "{message}"
        );
    });
}

#[test]
fn a_damaged_nixl_library_is_an_error_that_names_it() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("libnixl_capi.so"), "cut short").unwrap();
    alone(&[("KVFERRY_NIXL_DIR", dir.path().to_str().unwrap())], || {
        let message = load_nixl().unwrap_err().to_string();
        assert!(message.contains("libnixl_capi.so: file too short"), "{message}");
    });
}

fn assert_only_the_bundled_verbs_is_loaded() {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    assert!(maps.contains("/libibverbs-") && !maps.contains("/libibverbs.so"), "{maps}");
}

#[test]
fn the_usual_name_of_libibverbs_means_the_copy_in_the_wheel() {
    alone(LOOPBACK, || {
        assert_eq!(load_nixl().unwrap(), load_nixl().unwrap());
        // SAFETY: the library is open already, and the symbol is looked up but never called.
        unsafe {
            let verbs = Library::open(Some("libibverbs.so.1"), RTLD_NOW).unwrap();
            verbs.get::<*const ()>("ibv_get_device_list").unwrap();
        }
        assert_only_the_bundled_verbs_is_loaded();
    });
}

#[test]
#[ignore = "needs the package ibverbs-providers"]
fn a_packaged_rdma_driver_binds_to_the_copy_in_the_wheel() {
    alone(LOOPBACK, || {
        let _agent = agent("verbs");
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        assert!(maps.contains("/librxe-rdmav"), "the system's Soft-RoCE driver is not loaded");
        assert!(
            !maps.contains("/libmlx5.so"),
            "the system's mlx5 driver competes with the wheel's"
        );
        assert_only_the_bundled_verbs_is_loaded();
    });
}

#[test]
fn a_forked_child_cannot_register_its_parents_storage() {
    alone(LOOPBACK, || {
        let storage = HostStorage::new(MIB).unwrap();
        in_child(|| assert_forked(register_with_nixl(storage, &agent("child"), None)));
    });
}
