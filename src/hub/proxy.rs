//! Which proxy a request goes through, by the variables that curl and Python read.

use std::net::IpAddr;

use ipnet::IpNet;
use ureq::{Agent, AgentBuilder};
use url::Url;

use super::variables::Variables;

pub struct Proxies {
    http: Option<Proxy>,
    https: Option<Proxy>,
    /// The entries of `NO_PROXY`.
    exempt: Vec<String>,
}

pub struct Proxy {
    /// The variable that names the proxy. Errors give this, since the address may hold a password.
    pub variable: &'static str,
    /// `None` if the address is not that of an HTTP or a SOCKS proxy.
    pub agent: Option<Agent>,
}

impl Proxies {
    pub fn read(variables: &Variables, builder: impl Fn() -> AgentBuilder) -> Self {
        let proxy = |[lower, upper]: [&'static str; 2]| {
            let (variable, address) = variables.first(&[lower, upper, "all_proxy", "ALL_PROXY"])?;
            // ureq's `socks5` has the proxy resolve names, which is what `socks5h` asks for.
            let proxy = ureq::Proxy::new(address.replacen("socks5h://", "socks5://", 1));
            Some(Proxy { variable, agent: proxy.ok().map(|proxy| builder().proxy(proxy).build()) })
        };
        let exempt = variables.text(&["no_proxy", "NO_PROXY"]).unwrap_or_default().to_lowercase();
        Self {
            http: proxy(["http_proxy", "HTTP_PROXY"]),
            https: proxy(["https_proxy", "HTTPS_PROXY"]),
            exempt: exempt.split([',', ' ']).filter(|x| !x.is_empty()).map(String::from).collect(),
        }
    }

    pub fn for_url(&self, url: &Url) -> Option<&Proxy> {
        let proxy = if url.scheme() == "https" { &self.https } else { &self.http };
        proxy.as_ref().filter(|_| !self.exempt.iter().any(|entry| exempts(entry, url)))
    }
}

/// Whether an entry of `NO_PROXY` covers `url`. An entry is `*`,
/// a network, or a host or domain with an optional port.
fn exempts(entry: &str, url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    let bare_host = host.trim_matches(['[', ']']);
    if let (Ok(network), Ok(address)) = (entry.parse::<IpNet>(), bare_host.parse::<IpAddr>()) {
        return network.contains(&address);
    }
    let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or(0));
    let domain = entry.trim_start_matches(['*', '.']);
    let is_within = |name: &str| {
        name.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    };
    entry == "*" || [host, bare_host, &with_port].into_iter().any(is_within)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_exempts_hosts_domains_ports_and_networks() {
        for (entry, url, is_exempt) in [
            ("*", "https://example.org", true),
            ("example.org", "https://hub.example.org", true),
            (".example.org", "https://EXAMPLE.org", true),
            ("example.org", "https://notexample.org", false),
            ("example.org:8080", "http://example.org:8080", true),
            ("example.org:8080", "http://example.org", false),
            ("127.0.0.0/8", "http://127.1.2.3:9", true),
            ("127.0.0.0/24", "http://127.1.2.3:9", false),
            ("::1", "http://[::1]:9", true),
        ] {
            assert_eq!(exempts(entry, &url.parse().unwrap()), is_exempt, "{entry} for {url}");
        }
    }
}
