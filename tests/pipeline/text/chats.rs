//! What `plan --show-rows` shows of conversations, for templates with the traits of published ones.

use std::fs;

use serde_json::{Value, json};

use crate::project::Project;

const JOB: &str = "
model.path = 'model'
data = { train = 'data.jsonl', shuffle = false, pack = false, cache = 'cache' }
train = { steps = 1, batch_size = 1, precision = 'f32' }
optimizer.lr = 0.001
pipeline.devices = ['cpu']
metrics.listen = 'off'
";

/// What the model's own template makes of [`exchange`], and of [`tool_use`].
pub const EXCHANGE: &str = "<|turn|>user:When?<|end|><|turn|>assistant:⟦At six.<|end|>⟧";
pub const TOOL_USE: &str = "<|turn|>user:When?<|end|><|turn|>assistant:\
    ⟦<tool_call>tide {\"port\": \"Brest\"}</tool_call><|end|>⟧\
    <|turn|>tool:6<|end|><|turn|>assistant:⟦At six.<|end|>⟧";

/// The tiny chat model, which has a token for each byte, and a job that trains it on `rows`.
pub fn project(rows: impl IntoIterator<Item = Value>) -> Project {
    let project = Project::empty();
    for file in fs::read_dir("tests/fixtures/chat-model").unwrap().map(Result::unwrap) {
        let name = format!("model/{}", file.file_name().display());
        project.write(&name, fs::read(file.path()).unwrap());
    }
    project.write("job.toml", JOB);
    project.write("data.jsonl", String::from_iter(rows.into_iter().map(|row| format!("{row}\n"))));
    project
}

/// A project whose template writes `body` for each message `m`, between its role and its end.
fn with_turns(body: &str, rows: impl IntoIterator<Item = Value>) -> Project {
    let project = project(rows);
    let template = format!(
        "{{% for m in messages %}}<|turn|>{{{{ m.role }}}}:{body}<|end|>{{% endfor %}}\
         {{{{ '<|turn|>assistant:' if add_generation_prompt }}}}"
    );
    project.write("model/chat_template.jinja", template);
    project
}

pub struct Shown {
    /// Each with its targets in ⟦ ⟧.
    pub documents: Vec<String>,
    pub notes: String,
}

#[track_caller]
pub fn show(project: &Project, settings: &[&str]) -> Shown {
    let finished = project.troupe("plan job.toml --show-rows 99", settings);
    let documents = finished.stdout.lines().filter_map(|line| line.strip_prefix("    "));
    Shown { documents: documents.map(String::from).collect(), notes: finished.stderr }
}

pub fn says(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

pub fn exchange() -> Value {
    json!({"messages": [says("user", "When?"), says("assistant", "At six.")]})
}

fn tool_use(arguments: Value) -> Value {
    let function = json!({"name": "tide", "arguments": arguments});
    let call = json!({"id": "call00001", "type": "function", "function": function});
    json!({"messages": [
        says("user", "When?"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00001", "content": "6"},
        says("assistant", "At six."),
    ]})
}

fn both_forms_of_arguments() -> [Value; 2] {
    [json!({"port": "Brest"}), json!(r#"{"port": "Brest"}"#)].map(tool_use)
}

/// A row with further columns.
pub fn with(mut row: Value, columns: Value) -> Value {
    row.as_object_mut().unwrap().extend(columns.as_object().unwrap().clone());
    row
}

#[test]
fn a_rows_variables_win_over_the_jobs_and_those_over_the_tokenizers() {
    let own = with(exchange(), json!({"chat_template_kwargs": {"enable_thinking": false}}));
    let sourced = with(exchange(), json!({"documents": [{"title": "Tides"}]}));
    let project = project([own, sourced]);
    project.write(
        "model/chat_template.jinja",
        "{{ bos_token }} {{ 'slow' if enable_thinking | default(true) else 'quick' }} \
         {{ documents[0].title if documents }}:{{ messages[0].content }}{{ messages[1].content }}",
    );
    let shown = show(&project, &[]).documents;
    assert_eq!(shown, ["<s> quick :When?⟦At six.⟧", "<s> slow Tides:When?⟦At six.⟧"]);

    let job = "data.template_variables={ enable_thinking = true, bos_token = 'B', efort = 1 }";
    let shown = show(&project, &[job]);
    assert_eq!(shown.documents, ["B quick :When?⟦At six.⟧", "B slow Tides:When?⟦At six.⟧"]);
    assert!(shown.notes.contains("the chat template does not use: `efort`"), "{}", shown.notes);
}

#[test]
fn sample_gives_the_template_the_jobs_variables() {
    let body = "{{ raise_exception('no mode') if mode is undefined }}{{ m.content }}";
    let project = with_turns(body, [exchange()]).with(&["data.template_variables={ mode = 1 }"]);
    project.troupe("train job.toml --out run", &[]);
    project.troupe("sample run When? --max-tokens 1", &[]);
    let without = project.attempt("sample run When?", &["data.template_variables={}"]);
    without.assert_refusal(&["no mode"]);
}

#[test]
fn all_that_follows_the_generation_prompt_is_a_target() {
    let turns = [exchange()["messages"].take(), exchange()["messages"].take()];
    let row = json!({"messages": Vec::from_iter(turns.iter().flat_map(|x| x.as_array().unwrap()))});
    for (answer, cue, expected) in [
        ("<think></think>{{ m.content }}", "<think>", "<think>⟦</think>At six.<|end|>⟧"),
        ("<think></think>{{ m.content }}", "", "⟦<think></think>At six.<|end|>⟧"),
        ("<think></think>{{ m.content }}", "<think></think>", "<think></think>⟦At six.<|end|>⟧"),
        (
            "[final]{% generation %}{{ m.content }}{% endgeneration %}",
            "",
            "⟦[final]At six.<|end|>⟧",
        ),
    ] {
        let project = project([row.clone()]);
        // Every prompt starts differently from the whole conversation.
        for start in ["", "{{ messages | length }}"] {
            let template = format!(
                "{start}{{% for m in messages %}}<|turn|>{{{{ m.role }}}}:{{% if m.role == 'user' %}}\
                 {{{{ m.content }}}}{{% else %}}{answer}{{% endif %}}<|end|>{{% endfor %}}\
                 {{{{ '<|turn|>assistant:{cue}' if add_generation_prompt }}}}"
            );
            project.write("model/chat_template.jinja", template);
            let exchange = format!("<|turn|>user:When?<|end|><|turn|>assistant:{expected}");
            let shown = show(&project, &[]).documents;
            assert_eq!(shown[0].trim_start_matches('4'), exchange.repeat(2), "{start}{answer}");
        }
    }
}

#[test]
fn arguments_reach_each_template_in_the_form_that_it_takes() {
    assert_eq!(show(&project(both_forms_of_arguments()), &[]).documents, [TOOL_USE; 2]);
    for arguments in [
        "{{ '' + c.function.arguments }}",
        "{{ c.function.arguments }}",
        "{% for k, v in c.function.arguments.items() %}{{ {k: v} | tojson }}{% endfor %}",
        "{{ '?' if c.function.arguments is string }}{{ c.function.arguments | tojson }}",
    ] {
        let body = format!(
            "{{{{ m.content }}}}{{% for c in m.tool_calls %}}<tool_call>{{{{ c.function.name }}}} \
             {arguments}</tool_call>{{% endfor %}}"
        );
        let project = with_turns(&body, both_forms_of_arguments());
        assert_eq!(show(&project, &[]).documents, [TOOL_USE; 2], "{arguments}");
    }
}

#[test]
fn a_call_is_found_though_its_reasoning_is_written_only_in_the_last_turn() {
    let body = "{% if m.tool_calls %}{% set c = m.tool_calls[0].function %}\
        {{ '<think>' ~ m.thinking ~ '</think>' if m.thinking and loop.last }}\
        <tool_call>{{ c.name }} {{ c.arguments | tojson }}</tool_call>\
        {% elif m.role == 'tool' and not loop.previtem.tool_calls %}\
        {{ raise_exception('a result needs a call before it') }}{% endif %}{{ m.content }}";
    let mut row = tool_use(json!({"port": "Brest"}));
    row["messages"][1]["thinking"] = json!("Look it up.");
    let shown = show(&with_turns(body, [row]), &[]);
    assert_eq!(shown.documents, [TOOL_USE]);
    assert!(shown.notes.contains("leaves out 1 reasoning part"), "{}", shown.notes);
}

#[test]
fn every_dialect_of_a_tool_call_gives_the_same_row() {
    let call = json!({"name": "tide", "arguments": {"port": "Brest"}});
    let turn = |from: &str, value: &str| json!({"from": from, "value": value});
    let around = |call: Value, result: Value| json!({"messages": [says("user", "When?"), call, result, says("assistant", "At six.")]});
    let rows = [
        json!({"conversations": [
            turn("human", "When?"),
            turn("function_call", &call.to_string()),
            turn("observation", "6"),
            turn("gpt", "At six."),
        ]}),
        around(json!({"role": "assistant", "function_call": call}), says("function", "6")),
        around(json!({"role": "assistant", "tool_calls": [call]}), says("ipython", 6)),
        around(
            says(
                "assistant",
                json!([{"type": "tool_use", "name": "tide", "input": call["arguments"]}]),
            ),
            says(
                "user",
                json!([{"type": "tool_result", "content": [{"type": "text", "text": "6"}]}]),
            ),
        ),
    ];
    assert_eq!(show(&project(rows.clone()), &[]).documents, [TOOL_USE; 4]);

    let needs_ids = "{{ m.content }}{% for c in m.tool_calls %}\
        {{ raise_exception('no id') if c.id | length != 9 }}\
        <tool_call>{{ c.function.name }} {{ c.function.arguments | tojson }}</tool_call>{% endfor %}\
        {{ raise_exception('no id') if m.role == 'tool' and m.tool_call_id | length != 9 }}";
    assert_eq!(show(&with_turns(needs_ids, [rows[0].clone()]), &[]).documents, [TOOL_USE]);
}

#[test]
fn parts_stay_apart_for_a_template_that_takes_them() {
    let text = |text: &str| json!({"type": "text", "text": text});
    let thought = json!({"type": "thinking", "thinking": "Hm."});
    let row = json!({"messages": [
        says("user", json!([text("a"), text("b")])),
        says("assistant", json!([thought, text("c")])),
    ]});
    for (body, question, answer) in [
        ("{% for p in m.content %}{{ p.text or p.thinking or p }};{% endfor %}", "a;b;", "Hm.;c;"),
        ("{{ m.reasoning_content }}/{{ m.content }}", "/ab", "Hm./c"),
    ] {
        let expected = format!("<|turn|>user:{question}<|end|><|turn|>assistant:⟦{answer}<|end|>⟧");
        assert_eq!(show(&with_turns(body, [row.clone()]), &[]).documents, [expected]);
    }
}

#[test]
fn a_dropped_answer_or_call_is_refused_unless_the_job_accepts_that() {
    let mut two_calls = tool_use(json!({"port": "Brest"}));
    let calls = two_calls["messages"][1]["tool_calls"].as_array_mut().unwrap();
    calls.push(calls[0].clone());
    let first_call = "{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}";
    let mut two_answers = exchange();
    two_answers["messages"]
        .as_array_mut()
        .unwrap()
        .extend([says("user", "?"), says("assistant", "!")]);
    for (body, row, noun, trained) in [
        ("{{ m.content }}", tool_use(json!({})), "tool call", 1),
        (first_call, two_calls, "tool call", 2),
        ("{{ m.content if loop.last or m.role == 'user' }}", two_answers, "answer", 1),
    ] {
        let project = with_turns(body, [row]);
        let shown = show(&project, &["data.accept_dropped_answers=true"]);
        assert_eq!(shown.documents[0].matches('⟦').count(), trained, "{body}");
        assert!(shown.notes.contains(&format!("leaves out 1 {noun}")), "{}", shown.notes);
        let dropped = format!("leaves out the {noun} in message 2");
        project.assert_refused(&[], &["line 1", &dropped, "data.accept_dropped_answers"]);
    }
}

#[test]
fn what_else_a_template_leaves_out_is_counted_and_named_from_the_cache_too() {
    let row = json!({
        "messages": [
            says("developer", "Be brief."),
            {"role": "user", "content": "When?", "name": "Ann"},
            {"role": "assistant", "content": "At six.", "reasoning": "Hm."},
        ],
        "tools": [{"type": "function", "function": {"name": "tide"}}],
        "source": "almanac",
    });
    let project =
        with_turns("{{ m.content if m.role != 'developer' }}", [row.clone(), row.clone()]);
    let expected = "the chat template leaves out 2 `developer` turns, 2 reasoning parts, \
        2 tool definitions; unused columns: `source`; unused keys of messages: `name`";
    for is_rewritten in [false, false, true] {
        if is_rewritten {
            project.write("data.jsonl", project.read("data.jsonl"));
        }
        let report = project.troupe("prepare job.toml", &[]).stdout;
        assert_eq!(report.matches(expected).count(), 1, "{report}");
    }
}

#[test]
fn a_template_that_writes_far_more_than_it_is_given_is_refused() {
    let project = with_turns("{{ m.content }}{{ ' a' * 400000 }}", [exchange()]);
    project.assert_refused(&[], &["line 1", "chat template passed its limit"]);
}

#[test]
fn a_template_that_runs_away_is_stopped() {
    for body in [
        "{% for i in range(99999) %}{% for j in range(99999) %}xxxxxxxx{% endfor %}{% endfor %}",
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{% set n = namespace(s='ab') %}{% for i in range(64) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% macro f(x) %}{% if x %}{{ f(x - 1) }}{{ f(x - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
        "{{ 'x' * 99999999 }}",
        "{{ ('x' * 999999).replace('x', 'y' * 999999) }}",
        "{{ (['a'] * 99999) | tojson(indent='x' * 999999) }}",
    ] {
        let project = project([exchange()]);
        project.write("model/chat_template.jinja", body);
        project.assert_refused(&[], &["line 1", "chat template passed its limit"]);
    }
}

#[test]
fn a_template_that_prints_a_list_doubled_64_times_is_stopped() {
    let doubled = "{% set n = namespace(list=[1]) %}\
        {% for i in range(64) %}{% set n.list = [n.list, n.list] %}{% endfor %}";
    for printed in ["{{ n.list }}", "{% set kept %}{{ n.list }}{% endset %}"] {
        let project = project([exchange()]);
        project.write("model/chat_template.jinja", [doubled, printed].concat());
        project.assert_refused(&[], &["line 1", "chat template passed its limit"]);
    }
}

/// A template that sets `n.x` to `first`, then `rounds` times to `next`, and then does `last`.
fn growing(first: &str, rounds: usize, next: &str, last: &str) -> String {
    format!(
        "{{% set n = namespace(x={first}) %}}\
         {{% for i in range({rounds}) %}}{{% set n.x = {next} %}}{{% endfor %}}{last}"
    )
}

#[track_caller]
fn assert_template_refused(template: &str, words: &str) {
    let project = project([exchange()]);
    project.write("model/chat_template.jinja", template);
    project.assert_refused(&[], &["line 1", words]);
    let error = troupe::Trainer::load(project.path("job.toml")).err().expect("it is refused");
    assert!(error.to_string().contains(words), "{error}");
}

#[test]
fn a_template_that_builds_a_huge_value_is_stopped_before_it_becomes_text() {
    const WORDS: &str = "chat template passed its limit";
    for next in
        ["[n.x, n.x]", "n.x + n.x", "n.x * 2", "n.x, n.x", "{1: n.x, 2: n.x}", "dict(a=n.x, b=n.x)"]
    {
        for last in ["{{ n.x ~ '' }}", "{{ n.x | string }}", "{{ n.x | join }}"] {
            assert_template_refused(&growing("[1]", 64, next, last), WORDS);
        }
    }
    assert_template_refused(&growing("'ab'", 64, "n.x + n.x", ""), WORDS);
    for template in [
        "{{ [[[1] * 9999] * 9999] * 9999 ~ '' }}",
        "{{ [1] | batch(99999, 'x' * 999999) | string }}",
        "{{ range(99999) | join('x' * 999999) }}",
        "{% macro f(x, k) %}{{ f([x, x], k - 1) if k else x ~ '' }}{% endmacro %}{{ f(1, 40) }}",
        "{{ ('{0}' * 99999).format('x' * 999999) }}",
        "{{ '{:9999999999}'.format(1) }}",
        "{{ ('%(a)s' * 99999) | format({'a': 'x' * 999999}) }}",
    ] {
        assert_template_refused(template, WORDS);
    }
}

#[test]
fn a_template_that_nests_without_end_is_stopped() {
    for (next, words) in [
        ("[n.x]", "over 256 deep"),
        ("{'a': n.x}", "over 256 deep"),
        ("n.x | batch(1)", "over 256 deep"),
        ("n", "inside another value"),
        ("loop", "inside another value"),
        ("n.x[:]", "passed its limit"),
        ("n.x | map('reverse')", "passed its limit"),
    ] {
        assert_template_refused(&growing("[[1]]", 100_000, next, "{{ n.x }}"), words);
    }
    assert_template_refused(&format!("{{{{ 1{} }}}}", " + x".repeat(100_000)), "over 512 terms");
}

/// A run resumes only on the tokens and targets that it began with. Version 0.1.0 stored this hash.
#[test]
fn ordinary_conversations_keep_the_fingerprint_that_released_runs_hold() {
    let parts = json!([{"type": "text", "text": "When"}, {"type": "text", "text": "?"}]);
    let project = project([
        with(exchange(), json!({"system": "Be brief.", "id": 1})),
        tool_use(json!({"port": "Brest"})),
        json!({"prompt": [says("user", parts)], "completion": "At six."}),
        json!({"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]}),
    ]);
    project.troupe("train job.toml --out run", &[]);
    let manifest = project.read("run/checkpoints/step-00000001/manifest.json");
    assert!(manifest.contains("b3dded78a8c2dbedd5da6e393401e5e0"), "{manifest}");
}

#[test]
fn special_tokens_map_wins_unless_the_config_lists_the_added_tokens() {
    let project = project([json!({"text": "a"})]);
    project.write("model/special_tokens_map.json", r#"{"eos_token": "<|turn|>"}"#);
    project.write("model/tokenizer_config.json", r#"{"eos_token": "<|end|>"}"#);
    assert_eq!(show(&project, &[]).documents, ["a⟦<|turn|>⟧"]);
    project.write("model/tokenizer_config.json", r#"{"added_tokens_decoder": {}}"#);
    assert_eq!(show(&project, &[]).documents, ["a⟦<|end|>⟧"]);
}

/// The ids are those of transformers 5. `a` is 64, `b` is 65 and a space is 220.
#[test]
fn the_tokenizers_config_wins_over_its_file() {
    let end = json!({"content": "<|end|>", "special": true, "lstrip": true, "rstrip": true,
        "normalized": false, "single_word": false});
    for (config, text, expected) in [
        (json!({"added_tokens_decoder": {"257": end}}), "a <|end|> b", json!([64, 257, 65, 257])),
        (json!({"additional_special_tokens": ["ab"]}), "aab", json!([64, 261, 257])),
        (
            json!({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": true}),
            "a",
            json!([220, 64, 257]),
        ),
        (json!({"tokenizer_class": "Qwen2Tokenizer"}), "e\u{301}", json!([127, 102, 257])),
    ] {
        let project = project([json!({"text": text})]);
        project.write("model/tokenizer_config.json", config.to_string());
        let length = format!("data.sequence_length={}", expected.as_array().unwrap().len());
        let shown = project.troupe("plan job.toml --show-rows 1 --json", &[&length]).json();
        assert_eq!(shown["rows"][0]["input_ids"], expected, "{config}");
    }
}
