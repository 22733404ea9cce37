fn main() {
    // UCX asks for the driver by this name. The library is never unloaded, because its streams'
    // threads outlive any `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
