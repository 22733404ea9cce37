//! How the library and the agent use the driver, and drivers that differ from the usual one.

use kvferry::ErrorKind;
use kvferry_integration::script::Mistake;
use kvferry_integration::{Node, OfferArgs, quote};

use super::*;
use crate::fixture::{Halfway, assert_fails, close, sequences};

#[test]
#[ignore = "needs the emulated GPU"]
fn agents_on_one_machine_write_each_slot_with_one_copy_on_the_gpu() {
    let machine = Machine::new("");
    let (prefill, decode) = (Member::new(&machine), Member::new(&machine));
    let bytes = [1, MANY_TOKENS].map(|tokens| transfer(&prefill.pool, &decode.pool, tokens).bytes);
    let calls = machine.calls_of(prefill.agent.pid());
    assert_eq!(copies(&calls), [("device-to-device".into(), bytes.iter().sum())]);
    assert_eq!(calls.iter().filter(|call| call.call.starts_with("cuMemcpy")).count(), 1 + 6);
    assert_eq!(copies(&machine.calls_of(decode.agent.pid())), []);
}

#[test]
#[ignore = "needs the emulated GPU"]
fn kernels_are_loaded_once_at_register_and_the_reactor_never_calls_the_driver() {
    let machine = Machine::new("");
    let (mut prefill, decode) = (Member::new(&machine), Member::new(&machine));
    let count = |pool: &Pool, name: &str| {
        machine.calls_of(pool.worker.pid()).iter().filter(|call| call.call == name).count()
    };
    assert_eq!(count(&prefill.pool, "cuModuleLoadData"), 1);
    prefill.assert_sends(&decode, "device");
    // A pool that is closed in mid-transfer, a restart, and a fence that has to be polled.
    let second = prefill.pool.worker.register(&on_gpu());
    let halfway = Halfway::between(&second, &decode.pool);
    close(second);
    halfway.pull.wait().unwrap_err();
    prefill.agent.restart();
    prefill.pool.wait_registered();
    assert_eq!(count(&prefill.pool, "cuModuleLoadData"), 1);
    tell(&prefill.pool, Command::Stall);
    let (sent, received) = sequences(&prefill.pool, &decode.pool, 1);
    let offer = prefill.pool.offer_with(&sent, OfferArgs::default()).unwrap();
    tell(&prefill.pool, Command::Resume);
    decode.pool.pull([offer.ticket], &received).wait().unwrap();

    for member in [&prefill, &decode] {
        for Call { thread, call, .. } in machine.calls_of(member.pool.worker.pid()) {
            assert_ne!(thread, "kvferry", "the reactor has called {call}");
            let can_wait =
                ["Alloc", "Free", "Ipc", "Module", "egister"].iter().any(|it| call.contains(it));
            assert!(!(thread == "kvferry-copy" && can_wait), "{call} was called inside a gate");
        }
    }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn device_rings_work_on_every_driver_that_is_claimed() {
    for (settings, flushes) in [
        ("", true),
        ("EMULATED_GPU_FAULTS=no-flush", false),
        ("EMULATED_GPU_DRIVER=12000", true),
        ("EMULATED_GPU_DRIVER=13000", true),
    ] {
        let machine = Machine::new(settings);
        let (prefill, decode) = (Member::new(&machine), Member::new(&machine));
        prefill.assert_sends(&decode, "device");
        let calls = machine.calls_of(decode.pool.worker.pid());
        assert_eq!(calls.iter().any(|call| call.call == "cuFlushGPUDirectRDMAWrites"), flushes);

        // With no stream, on drivers that can mark a whole context and on those that cannot.
        let (sent, received) = sequences(&prefill.pool, &decode.pool, 100);
        tell(&prefill.pool, Command::Synchronize);
        let (sequence, time) = (sent.clone(), std::time::Duration::from_millis(500));
        tell(&prefill.pool, Command::FillSlowly { pool: prefill.pool.id, sequence, time });
        let offer = prefill.pool.offer_with(&sent, OfferArgs::default()).unwrap();
        decode.pool.pull([offer.ticket], &received).wait().unwrap();
        decode.pool.assert_holds(&received);
    }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn each_mig_instance_gets_its_own_ring() {
    let machine = Machine::new("EMULATED_GPU_FAULTS=mig");
    let member = Member::start(&machine, machine.agent(""), "CUDA_VISIBLE_DEVICES=1");
    let held = [0, 1].map(|gpu| machine.gpu(gpu).processes.get(&member.agent.pid()).copied());
    assert_eq!(held, [None, Some(120 * MIB)]);
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_toolkits_stub_does_not_hide_the_driver() {
    let (machine, node) = (Machine::new(""), Node::loopback());
    let stubs = quote(node.new_dir());
    // The real one too answers every call with CUDA_ERROR_STUB_LIBRARY.
    node.run(&format!(
        "echo 'int cuInit() {{ return 34; }}' | cc -shared -o {stubs}/libcuda.so -x c -"
    ));
    let path = format!("LD_LIBRARY_PATH={stubs}:\"$LD_LIBRARY_PATH\"");
    let [prefill, decode] = [0, 1].map(|_| Member::start(&machine, machine.agent(&path), &path));
    prefill.assert_sends(&decode, "device");
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_worker_whose_gpu_cannot_be_used_is_told_why() {
    let machine = Machine::new("");
    let agent = machine.agent("").start();
    let (memory, layout) = (ErrorKind::Memory, ErrorKind::InvalidLayout);
    for (variables, mistake, kind, words) in [
        ("CUDA_VISIBLE_DEVICES=", Mistake::HostAsDevice, memory, "CUDA_VISIBLE_DEVICES"),
        ("EMULATED_GPU_DRIVER=11080", Mistake::HostAsDevice, memory, "CUDA 12.0 or later"),
        ("EMULATED_GPU_FAULTS=cuInit=803", Mistake::HostAsDevice, memory, "DRIVER_MISMATCH"),
        ("", Mistake::OtherDevice, layout, "but it is on GPU 0"),
    ] {
        let outcome =
            machine.worker(&agent, variables).call::<()>(Command::RegisterWrongly(mistake));
        assert_fails(outcome, kind, words);
    }
    let worker = machine.worker(&agent, "EMULATED_GPU_FAULTS=cuModuleLoadData=209");
    assert_fails(worker.try_register(&on_gpu()).map(drop), memory, "compute capability 7.0");
    assert_eq!(agent.status().ring_bytes, 0);
}
