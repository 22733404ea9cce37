//! Files that change under a running agent.

use std::os::unix::fs::symlink;

use super::*;

#[tokio::test]
async fn a_kubernetes_link_swap_is_taken_up_and_open_connections_go_on() {
    let cluster = cluster();
    let (old, new, mount) = (node(&cluster, "old"), node(&cluster, "new"), TempDir::new().unwrap());
    symlink(old.path(), mount.path().join("..data")).unwrap();
    for name in [CA_CRT, TLS_CRT, TLS_KEY] {
        symlink(Path::new("..data").join(name), mount.path().join(name)).unwrap();
    }
    let mut identity = load(&mount);
    let server = listen(ServerConfig::with_crypto(identity.server_config()));
    let peer = ClientConfig::new(load(&cluster).client_config());
    let (dialled, accepted) = dial(peer.clone(), &server).await;
    assert!(!identity.reload().unwrap());

    symlink(new.path(), mount.path().join("..data_tmp")).unwrap();
    fs::rename(mount.path().join("..data_tmp"), mount.path().join("..data")).unwrap();
    assert!(identity.reload().unwrap());
    assert!(!identity.reload().unwrap());
    assert_eq!(identity.subject(), "CN=new");

    server.set_server_config(Some(ServerConfig::with_crypto(identity.server_config())));
    assert_carries_bytes(&dialled.unwrap(), &accepted.unwrap()).await;
    let shown = dial(peer, &server).await.0.unwrap().peer_identity().unwrap();
    assert_eq!(
        shown.downcast_ref(),
        Some(&files::certificates(TLS_CRT, &read(&new, TLS_CRT)).unwrap())
    );
}

#[tokio::test]
async fn each_state_of_a_half_written_renewal_is_reported_once_and_the_old_identity_stays() {
    let cluster = cluster();
    let (dir, new) = (node(&cluster, "old"), node(&cluster, "new"));
    let mut identity = load(&dir);
    let mut assert_kept = |cause| {
        assert_says(identity.reload(), cause);
        assert!(!identity.reload().unwrap());
        assert_eq!(identity.subject(), "CN=old");
    };
    fs::remove_file(dir.path().join(TLS_CRT)).unwrap();
    assert_kept("tls.crt is missing");
    write(&dir, TLS_CRT, &read(&new, TLS_CRT)[..200]);
    assert_kept("tls.crt is cut short");
    write(&dir, TLS_CRT, read(&new, TLS_CRT));
    assert_kept("tls.key does not match");
    assert_peers(&identity, &load(&cluster)).await;

    write(&dir, TLS_KEY, read(&new, TLS_KEY));
    assert!(identity.reload().unwrap());
    assert_eq!(identity.subject(), "CN=new");
}

#[test]
fn a_renewal_that_came_early_is_taken_up_once_it_is_valid() {
    let cluster = cluster();
    let (dir, new) = (node(&cluster, "old"), node(&cluster, "new"));
    let mut identity = load(&dir);
    for name in [TLS_CRT, TLS_KEY] {
        write(&dir, name, read(&new, name));
    }
    let now = SystemTime::now();
    assert_says(identity.reload_at(now - 3 * DAY), "not valid until");
    assert!(!identity.reload_at(now - 2 * DAY).unwrap());
    assert!(identity.reload_at(now).unwrap());
}

#[tokio::test]
async fn a_bundle_carries_a_cluster_from_one_authority_to_the_next() {
    let (old, new) = (cluster(), cluster());
    let (mut stays, mut moves) = (load(&old), load(&new));
    let new_authority = read(&new, CA_CRT);
    let bundle = read(&old, CA_CRT) + &new_authority;
    write(&old, CA_CRT, &bundle);
    write(&new, CA_CRT, &bundle);
    assert!(stays.reload().unwrap() && moves.reload().unwrap());
    assert_peers(&stays, &moves).await;
    assert_peers(&stays, &load(node(&new, "issued from a bundle"))).await;

    write(&new, CA_CRT, new_authority);
    assert!(moves.reload().unwrap());
    assert_says(handshake(&stays, &moves).await.1.map_err(Into::into), "UnknownIssuer");
}
