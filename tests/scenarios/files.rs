//! `check --from`, on files as people save them and on files that are wrong.

use std::{
    io::Write,
    process::{Command, Output, Stdio},
};

use hookwatch_lab::{
    Net,
    agent::{Place, check},
    program, source,
};

/// A master with no IPv6, so that every file has something to be found.
fn ipv4_host() -> Net {
    let net = Net::create();
    net.host.sh("ip -6 route del default; ip -6 addr del 2001:db8:1::1/64 dev eth0");
    net
}

fn piped(net: &Net, content: &[u8]) -> Output {
    let mut command = Place::new(net).command(&["check", "--no-dial", "--from", "-"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let _ = child.stdin.take().unwrap().write_all(content);
    let output = child.wait_with_output().unwrap();
    assert!(!format!("{output:?}").contains("SECRET"), "{output:?}");
    output
}

#[test]
fn each_kind_of_file_gives_its_findings_however_it_was_saved() {
    let net = ipv4_host();
    let expected = [
        ("install-config", "no_source_address no_source_address no_source_address"),
        ("kubeadm", "no_source_address no_source_address family_mismatch"),
        ("static-pod", "no_source_address proxy_intercepts"),
        ("k3s", "no_source_address family_mismatch"),
        ("kind", "no_source_address no_source_address"),
        ("k0s", "no_source_address no_source_address"),
        ("talos", "no_source_address family_mismatch proxy_intercepts"),
        ("cluster-api", "no_source_address no_source_address"),
        ("webhooks", "no_source_address timeout_exceeds_lease timeout_exceeds_lease blocks_recovery blocks_recovery"),
    ];
    for (name, causes) in expected {
        let path = source(&format!("tests/fixtures/{name}.yaml"));
        let (status, findings) = check(Place::new(&net).command(&["check", "--no-dial", "--from"]).arg(&path));
        assert_eq!(
            (status, findings.iter().map(|finding| finding.text("cause")).collect::<Vec<_>>().join(" ")),
            (1, causes.into()),
            "{name}"
        );

        let text = std::fs::read_to_string(path).unwrap();
        let windows = text.replace('\n', "\r\n");
        let utf16 = |unit: fn(u16) -> [u8; 2], mark: &str| {
            format!("{mark}{windows}").encode_utf16().flat_map(unit).collect::<Vec<_>>()
        };
        let variants: [(&str, Vec<u8>); 8] = [
            ("a BOM", format!("\u{feff}{text}").into()),
            ("CRLF", windows.clone().into()),
            ("PowerShell's UTF-16", utf16(u16::to_le_bytes, "\u{feff}")),
            ("big-endian UTF-16", utf16(u16::to_be_bytes, "\u{feff}")),
            ("comments", text.replace('\n', "  # fd00:bad::/64\n\n").into()),
            ("a comment in Latin-1", [b"# r\xe9seau\n", text.as_bytes()].concat()),
            ("spaces in lists", text.replace("/16,fd", "/16 , fd").replace("/48,", "/48, ").into()),
            ("upper-case IPv6", text.replace("fd00", "FD00").replace("db8", "DB8").into()),
        ];
        // Comments move the lines.
        let but_for_the_lines = |bytes: &[u8]| {
            let Output { status, stdout, stderr } = piped(&net, bytes);
            let mut report: serde_json::Value = serde_json::from_slice(&stdout).unwrap();
            report["findings"]
                .as_array_mut()
                .unwrap()
                .iter_mut()
                .for_each(|finding| assert!(finding["line"].take().is_u64()));
            (status, report, stderr)
        };
        let clean = but_for_the_lines(text.as_bytes());
        for (how, bytes) in variants {
            assert_eq!(but_for_the_lines(&bytes), clean, "{name} with {how}");
        }
    }
}

#[test]
fn json_lists_as_the_api_prints_them_are_read() {
    let rules = r#"[{"apiGroups":["*"],"apiVersions":["v1"],"operations":["UPDATE"],"resources":["*"]}]"#;
    let list = format!(
        "{{\n\t\"kind\": \"ValidatingWebhookConfigurationList\",\n\t\"items\": [{{\"webhooks\": [{{\"name\": \"a\\u001b.example.com\", \"rules\": {rules}, \"clientConfig\": {{\"url\": \"https://192.0.2.9\"}}}}]}}]\n}}"
    );
    let output = piped(&Net::create(), list.as_bytes());
    assert!(
        output.status.success() && String::from_utf8_lossy(&output.stdout).contains("timeout_exceeds_lease"),
        "{output:?}"
    );
}

#[test]
fn a_bad_file_gets_its_line_and_cause_and_keeps_its_secrets() {
    let net = ipv4_host();
    let webhook = "kind: ValidatingWebhookConfiguration\nwebhooks:\n- name: a\n  clientConfig: {url: 'https://a'}\n";
    let bomb =
        (1..30).fold("a0: &a0 [x, x]\n".to_owned(), |text, n| format!("{text}a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
    let cases = [
        (String::new(), "line 1: nothing to check"),
        ("kind: Secret\ndata: {a: TOP-SECRET}\n".into(), "line 1: nothing to check"),
        ("token: x\nservice-cidr: 10.96.0.0/33\n".into(), "line 2: 10.96.0.0/33 is not a CIDR"),
        ("service-cidr: TOP-SECRET\n".into(), "line 1: this value is not a CIDR"),
        ("networking:\n  machineNetwork:\n  - subnet: TOP-SECRET\n".into(), "line 3: this entry has no cidr"),
        ("service-cidr: 10.96.0.0/16\nservice-cidr: fd00::/112\n".into(), "line 2: service-cidr is given twice"),
        ("a: b\npullSecret: 'TOP-SECRET\nc: d\n".into(), "not valid YAML or JSON"),
        ("a: *TOP-SECRET\n".into(), "line 1: not valid YAML or JSON"),
        (format!("{webhook}  timeoutSeconds: TOP-SECRET\n"), "line 5: timeoutSeconds should be a whole number"),
        (format!("{webhook}  failurePolicy: TOP-SECRET\n"), "line 5: failurePolicy should be `Fail` or `Ignore`"),
        (webhook.replace("https://a", "TOP-SECRET"), "line 3: the url is not a valid https URL"),
        ("service-cidr: 10.96.0.0/16\n\0".into(), "line 2: this is not a text file"),
        (
            webhook.replace("name: a", "name:\u{a0}a"),
            "line 3: not valid YAML or JSON: there is a no-break space (U+00A0)",
        ),
        (
            webhook.replace("  client", "\u{a0}\u{a0}client"),
            "line 4: not valid YAML or JSON: there is a no-break space (U+00A0)",
        ),
        (format!("```yaml\n{webhook}```\n"), "line 1: not valid YAML or JSON: there is a Markdown fence"),
        (webhook.replace("  client", "\tclient"), "line 4: not valid YAML or JSON: there is a tab"),
        (format!("{webhook}#\u{1b}\n"), "line 5: not valid YAML or JSON: there is a control character (U+001B)"),
        ("[!tag, a".into(), "not valid YAML or JSON"),
        (
            configuration("a").replacen(
                '[',
                &format!("[{}", r#"{"name":"a","clientConfig":{"url":"https://a"}},"#.repeat(50_000)),
                1,
            ),
            "more than 50000 webhooks",
        ),
        (bomb, "aliases expand to too much"),
        ("- ".repeat(100_000), "nested too deeply"),
        ("#".repeat((64 << 20) + 1), "larger than 64 MiB"),
    ];
    for (content, message) in cases {
        let output = piped(&net, content.as_bytes());
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && said.contains("standard input: ") && said.contains(message),
            "{message}: {output:?}"
        );
    }
}

const ON_LEASES: &str = r#"{"name": "NAME.example.com", "clientConfig": {"url": "https://192.0.2.9"}, "rules": [{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["*"], "resources": ["leases"]}]}"#;

fn configuration(name: &str) -> String {
    format!(r#"{{"kind": "ValidatingWebhookConfiguration", "webhooks": [{}]}}"#, ON_LEASES.replace("NAME", name))
}

#[test]
fn what_kubectl_reads_is_read() {
    let net = Net::create();
    let (one, folder) = (configuration("one"), net.fresh("manifests"));
    for (how, content, webhooks) in [
        (
            "quoted text that is not indented",
            format!("kind: ConfigMap\ndata:\n  a: '{{\n  \"b\": []\n}}\n'\n---\n{one}"),
            1,
        ),
        ("JSON objects in a row", format!("{one}\n{}", configuration("two")), 2),
        ("a stray control character in JSON", one.replace(r#""kind""#, "\"note\": \"\u{80}\", \"kind\""), 1),
        ("an escaped emoji in JSON", one.replace(r#""kind""#, r#""note": "\ud83d\ude00", "kind""#), 1),
        (
            "a key that is given twice",
            one.replace(r#""rules""#, r#""timeoutSeconds": 1, "timeoutSeconds": 9, "rules""#),
            1,
        ),
        ("a no-break space in prose", format!("kind: ConfigMap\ndata:\n  a: voici\u{a0}:\u{a0}b\n---\n{one}"), 1),
    ] {
        let output = piped(&net, content.as_bytes());
        assert_eq!(
            String::from_utf8_lossy(&output.stdout).matches(r#""cause":"timeout_exceeds_lease""#).count(),
            webhooks,
            "{how}: {output:?}"
        );
    }
    std::fs::create_dir(&folder).unwrap();
    [("a.json", &*one), ("b.yaml", "kind: Secret"), ("README.md", "```")]
        .iter()
        .for_each(|(name, content)| std::fs::write(folder.join(name), content).unwrap());
    assert_eq!(check(Place::new(&net).command(&["check", "--no-dial", "--from"]).arg(folder)).1.len(), 2);
}

#[test]
fn the_largest_file_is_read_in_a_gibibyte_of_address_space() {
    let net = Net::create();
    let fields = Vec::from_iter((0..2000).map(|n| format!(r#""f{n}":{{"type":"string"}}"#))).join(",");
    let crd = format!(
        r#"{{"kind":"CustomResourceDefinition","spec":{{"versions":[{{"schema":{{"openAPIV3Schema":{{"properties":{{{fields}}}}}}}}}]}}}},"#
    );
    let list = format!(r#"{{"kind":"List","items":[{}{}]}}"#, crd.repeat((63 << 20) / crd.len()), configuration("one"));
    for (content, status, words) in
        [(list, 0, "one.example.com"), (format!("[{}1]", "1,".repeat(31 << 20)), 2, "too many values")]
    {
        let mut command = net.host.command("prlimit");
        command
            .arg("--as=1073741824")
            .arg(program("hookwatch"))
            .args(["check", "--no-dial", "--from"])
            .arg(net.write("large.json", content));
        let output = command.output().unwrap();
        assert!(output.status.code() == Some(status) && format!("{output:?}").contains(words), "{output:?}");
    }
}

#[test]
fn each_document_of_a_file_counts_and_one_with_no_kind_is_refused_for_that() {
    let net = ipv4_host();
    let talos = "version: v1alpha1\ncluster: {controlPlane: {endpoint: 'https://192.0.2.1:6443'}}\n";
    let network = "apiVersion: v1alpha1\nkind: KubeNetworkConfig\npodSubnets: ['fd00:244::/56']\nserviceSubnets: ['fd00:96::/112']\n";
    let k0s = "apiVersion: k0s.k0sproject.io/v1beta1\nkind: Cluster\nspec: {network: {serviceCIDR: 'fd00:96::/112'}}\n";
    let webhooks = "webhooks: [{name: a.b.c, clientConfig: {service: {name: guard, namespace: policy}}}]\n";
    let with_service = |metadata: &str, port: u16| {
        format!(
            "kind: ValidatingWebhookConfiguration\n{webhooks}---\napiVersion: v1\nkind: Service\nmetadata: {metadata}\nspec: {{ports: [{{port: {port}}}]}}\n"
        )
    };
    for (content, status, words) in [
        (format!("{talos}---\n{network}"), 1, "fd00:96::/112"),
        (format!("{network}---\n{talos}"), 1, "fd00:96::/112"),
        (network.into(), 1, "fd00:96::/112"),
        (k0s.into(), 1, "fd00:96::/112"),
        (webhooks.into(), 2, "has no kind"),
        (with_service("{name: site-guard, namespace: policy}", 443), 1, "service_missing"),
        (with_service("{name: guard, namespace: policy}", 8443), 1, "has no TCP port 443"),
        (with_service("{name: guard, namespace: policy}", 443), 0, "\"untested\":1"),
        (with_service("{name: guard}", 443), 0, "\"findings\":[]"),
        (with_service("{name: other, namespace: elsewhere}", 443), 0, "\"findings\":[]"),
    ] {
        let Output { status: exit, stdout, stderr } = piped(&net, content.as_bytes());
        let text = String::from_utf8([stdout, stderr].concat()).unwrap();
        assert!(
            exit.code() == Some(status) && text.contains(words) && !text.contains("10.96.0.0"),
            "{content}\n{text}"
        );
    }
}

/// An emulator has only some kinds of netlink socket. One runs an image of another architecture in many a CI job.
#[test]
fn a_file_gives_the_same_findings_under_an_emulator() {
    let net = ipv4_host();
    let causes = |mut command: Command| {
        let command = command.args(["check", "--no-dial", "--from"]).arg(source("tests/fixtures/webhooks.yaml"));
        let (status, findings) = check(Place::new(&net).apply(command));
        (status, Vec::from_iter(findings.iter().map(|finding| finding["cause"].clone())))
    };
    let mut emulated = net.host.command(program(&format!("qemu-{}", std::env::consts::ARCH)));
    emulated.arg(program("hookwatch"));
    assert_eq!(causes(emulated), causes(net.host.command(program("hookwatch"))));
}
