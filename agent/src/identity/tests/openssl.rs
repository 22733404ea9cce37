//! Files that the `openssl` command wrote.

use std::process::Command;

use super::*;

const EC: &str = "ecparam -name prime256v1 -genkey";
const NODE: &str = "basicConstraints=CA:FALSE\nextendedKeyUsage=serverAuth,clientAuth\nsubjectAltName=DNS:other.invalid";

fn openssl(dir: &TempDir, line: &str) -> String {
    let output = Command::new("openssl")
        .args(line.split(' '))
        .current_dir(dir)
        .output()
        .expect("these tests need openssl");
    assert!(output.status.success(), "openssl {line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A folder with `ca.crt`, `ca.key` and `tls.key`, both keys made by `keygen`.
fn authority(keygen: &str) -> TempDir {
    let dir = TempDir::new().unwrap();
    for name in [CA_KEY, TLS_KEY] {
        write(&dir, name, openssl(&dir, keygen));
    }
    openssl(&dir, "req -x509 -key ca.key -subj /O=Example/CN=root -days 30 -out ca.crt");
    dir
}

/// Makes `NAME.crt` for `NAME.key`.
fn sign(dir: &TempDir, name: &str, issuer: &str, days: u32, extensions: &str) {
    write(dir, "extensions", extensions);
    openssl(dir, &format!("req -new -key {name}.key -subj /CN={name} -out request"));
    openssl(
        dir,
        &format!(
            "x509 -req -in request -CA {issuer}.crt -CAkey {issuer}.key -days {days} -extfile extensions -out {name}.crt"
        ),
    );
}

#[tokio::test]
async fn every_usual_kind_of_key_serves_a_node_and_an_authority() {
    for (keygen, label) in [
        (EC, "BEGIN EC PRIVATE KEY"),
        ("genrsa -traditional 2048", "BEGIN RSA PRIVATE KEY"),
        ("genpkey -algorithm RSA", "BEGIN PRIVATE KEY"),
        ("genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-384", "BEGIN PRIVATE KEY"),
        ("genpkey -algorithm ED25519", "BEGIN PRIVATE KEY"),
    ] {
        let dir = authority(keygen);
        assert!(read(&dir, TLS_KEY).contains(label), "{keygen}");
        sign(&dir, "tls", "ca", 10, NODE);
        assert_peers(&load(&dir), &load(node(&dir, "issued"))).await;
    }
}

#[tokio::test]
async fn a_chain_reaches_the_authority_through_an_intermediate_and_ends_with_it() {
    let dir = authority(EC);
    write(&dir, "middle.key", openssl(&dir, EC));
    sign(&dir, "middle", "ca", 2, "basicConstraints=critical,CA:TRUE");
    sign(&dir, "tls", "middle", 10, NODE);
    assert_says(Identity::load(dir.path()), "intermediate");

    // With `-text`, a description precedes the PEM.
    write(&dir, TLS_CRT, openssl(&dir, "x509 -in tls.crt -text") + &read(&dir, "middle.crt"));
    assert_peers(&load(&dir), &load(node(&dir, "issued"))).await;
    assert!(load(&dir).not_after() <= SystemTime::now() + 2 * DAY);
}

#[tokio::test]
async fn a_node_cannot_issue_certificates() {
    let dir = authority(EC);
    sign(&dir, "tls", "ca", 10, NODE);
    write(&dir, "guest.key", openssl(&dir, EC));
    sign(&dir, "guest", "tls", 10, NODE);
    let chain = read(&dir, "guest.crt") + &read(&dir, TLS_CRT);
    assert_refused(dir.path(), &chain, &read(&dir, "guest.key"), "EndEntityUsedAsCa").await;
}

#[tokio::test]
async fn a_peer_whose_certificate_expired_is_refused_in_both_roles() {
    let dir = authority(EC);
    sign(&dir, "tls", "ca", 0, NODE);
    // Zero days end with the second of issue.
    tokio::time::sleep(Duration::from_millis(1100)).await;
    assert_says(Identity::load(dir.path()), "tls.crt expired at");
    assert_refused(
        node(&dir, "member").path(),
        &read(&dir, TLS_CRT),
        &read(&dir, TLS_KEY),
        "expired",
    )
    .await;
}

#[test]
fn a_certificate_must_suit_both_roles() {
    let dir = authority(EC);
    for (extensions, cause) in [
        ("extendedKeyUsage=serverAuth", "lacks the client usage"),
        ("extendedKeyUsage=clientAuth", "lacks the server usage"),
        ("extendedKeyUsage=codeSigning", "lacks the server and client usages"),
        ("basicConstraints=CA:TRUE", "is an authority's certificate"),
    ] {
        sign(&dir, "tls", "ca", 10, extensions);
        assert_says(Identity::load(dir.path()), cause);
    }
    // cert-manager lists no extended usages unless asked to.
    sign(&dir, "tls", "ca", 10, "keyUsage=digitalSignature,keyEncipherment");
    assert_eq!(load(&dir).subject(), "CN=tls");
}

#[test]
fn an_unusable_key_is_named() {
    let dir = authority(EC);
    sign(&dir, "tls", "ca", 10, NODE);
    for (line, cause) in [
        ("pkey -in ca.key -aes128 -passout pass:example", "tls.key is encrypted"),
        ("ec -in ca.key -aes128 -passout pass:example", "tls.key is encrypted"),
        ("pkey -in ca.key -pubout", "holds no private key"),
        ("genrsa 1024", "RSA of 2048 to 4096 bits"),
        ("ecparam -name secp521r1 -genkey", "P-256 or P-384"),
    ] {
        write(&dir, TLS_KEY, openssl(&dir, line));
        assert_says(Identity::load(dir.path()), cause);
    }
}

#[test]
fn openssl_accepts_what_kvferry_issues() {
    let dir = cluster();
    for purpose in ["sslclient", "sslserver"] {
        let verdict = openssl(
            &dir,
            &format!("verify -x509_strict -purpose {purpose} -CAfile ca.crt tls.crt"),
        );
        assert_eq!(verdict.trim(), "tls.crt: OK");
    }
}
