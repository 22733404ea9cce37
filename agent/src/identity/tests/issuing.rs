//! What `kvferry certs` writes.

use std::os::unix::fs::{PermissionsExt, symlink};

use super::*;

#[tokio::test]
async fn issued_nodes_join_the_cluster_without_its_key() {
    let cluster = cluster();
    let (a, b) = (node(&cluster, "a"), node(&cluster, "b"));
    assert_eq!(load(&a).subject(), "CN=a");
    assert!(!a.path().join(CA_KEY).exists());
    assert_ne!(read(&a, TLS_KEY), read(&b, TLS_KEY));
    assert_peers(&load(&a), &load(&b)).await;
    assert_peers(&load(&a), &load(&cluster)).await;
}

#[test]
fn keys_are_private_to_their_owner() {
    let cluster = cluster();
    let node = node(&cluster, "node");
    for key in
        [cluster.path().join(CA_KEY), cluster.path().join(TLS_KEY), node.path().join(TLS_KEY)]
    {
        assert_eq!(key.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn one_existing_file_stops_all_writing() {
    for name in [CA_CRT, CA_KEY, TLS_CRT, TLS_KEY] {
        let dir = TempDir::new().unwrap();
        write(&dir, name, "mine");
        assert_says(create(dir.path()), &format!("{name} already exists"));
        assert_eq!(read(&dir, name), "mine");
        assert_eq!(dir.path().read_dir().unwrap().count(), 1);
    }
}

#[test]
fn a_key_is_not_written_through_a_link() {
    let dir = TempDir::new().unwrap();
    symlink("elsewhere", dir.path().join(TLS_KEY)).unwrap();
    assert_says(create(dir.path()), "tls.key already exists");
    assert!(!dir.path().join("elsewhere").exists());
}

#[test]
fn a_certificate_lasts_as_asked_but_no_longer_than_its_authority() {
    let cluster = cluster();
    let left = load(node(&cluster, "node")).not_after().duration_since(SystemTime::now()).unwrap();
    assert!(left <= DAY && left > DAY / 2, "{left:?}");

    let long = cluster.path().join("long");
    issue(cluster.path(), &long, &Request { valid_for: 20_000 * DAY, ..Request::default() })
        .unwrap();
    assert_eq!(load(long).not_after(), load(&cluster).not_after());
}

#[test]
fn a_refused_request_writes_nothing() {
    let cluster = cluster();
    let dir = cluster.path().join("node");
    let good = Request::default;
    for (request, cause) in [
        (Request { name: String::new(), ..good() }, "printable characters"),
        (Request { name: "a\nb".into(), ..good() }, "printable characters"),
        (Request { valid_for: Duration::ZERO, ..good() }, "100 years"),
        (Request { valid_for: Duration::MAX, ..good() }, "100 years"),
    ] {
        assert_says(issue(cluster.path(), &dir, &request), cause);
    }
    assert_says(issue(node(&cluster, "node").path(), &dir, &good()), "ca.key is missing");
    write(&cluster, CA_KEY, read(&cluster, TLS_KEY));
    assert_says(issue(cluster.path(), &dir, &good()), "ca.key does not match");
    assert!(!dir.exists());
}
