//! Which tokens a conversation has, and which of them are trained on.

use super::*;

fn marked(template: &str, row: Value) -> String {
    let fixture = Fixture::new();
    fixture.configure(json!(template));
    fixture.write_rows("a.jsonl", [row]);
    fixture.documents("a.jsonl", "date = 2024-07-06").remove(0)
}

#[test]
fn there_is_exactly_one_bos_in_chats_text_and_prompts() {
    let fixture = Fixture::new();
    fixture.write_rows(
        "a.jsonl",
        [chat(&["a", "b"]), json!({"text": "c"}), json!({"text": "<s>d</s>"})],
    );
    fixture.write("b.txt", "e\n");
    assert_eq!(
        fixture.documents("?.*", ""),
        ["<s>user: a<|end|>\nassistant: ⟦b<|end|>⟧\n", "<s>⟦c</s>⟧", "<s>⟦d</s>⟧", "<s>⟦e</s>⟧"]
    );
    let codec = fixture.codec("");
    let prompt = |text, as_chat| codec.decode(&codec.prompt(text, as_chat).unwrap());
    assert_eq!(prompt("a", true), "<s>user: a<|end|>\nassistant: ");
    assert_eq!([prompt("a", false), prompt("<s>a", false)], ["<s>a"; 2]);
    assert_eq!([0, 1, 2, 3].map(|id| codec.is_end(id)), [false, true, true, false]);
}

#[test]
fn targets_are_the_answers_even_if_they_repeat_the_question_or_the_markers() {
    assert_eq!(
        marked(TEMPLATE, chat(&["hi", "hi", "assistant: ", "user", "no", "yes", "bye"])),
        "<s>user: hi<|end|>\nassistant: ⟦hi<|end|>⟧\nuser: assistant: <|end|>\nassistant: ⟦user<|end|>⟧\n\
         user: no<|end|>\nassistant:⟦ yes<|end|>⟧\nuser: bye<|end|>\n"
    );
    assert_eq!(marked(TEMPLATE, chat(&["a", ""])), "<s>user: a<|end|>\nassistant: ⟦<|end|>⟧\n");
}

#[test]
fn the_last_turn_may_be_rendered_differently() {
    let template = "{% for m in messages %}{{ m.role[0] }}:\
        {% set parts = m.content.split('|') %}\
        {% if loop.last %}[{{ parts[:-1] | join }}]{% endif %}\
        {{ parts[-1] | trim }}{{ eos_token if loop.last else '<|end|>' }}{% endfor %}\
        {{ 'a:' if add_generation_prompt }}";
    assert_eq!(
        marked(template, chat(&["q", "why|one ", "r", " two", "s", "three"])),
        "u:q<|end|>a:⟦one<|end|>⟧u:r<|end|>a:⟦two<|end|>⟧u:s<|end|>a:⟦[]three</s>⟧"
    );
    assert_eq!(marked(template, chat(&["q", "why|one"])), "u:q<|end|>a:⟦[why]one</s>⟧");
}

#[test]
fn a_turn_may_end_in_plain_words_or_in_nothing() {
    let with = |ending: &str| {
        let template = format!(
            "{{% for m in messages %}}{{{{ m.role[0] }}}}>{{{{ m.content }}}}{ending}{{% endfor %}}"
        );
        marked(&template, chat(&["a", "b", "c", "d"]))
    };
    assert_eq!(with("[END]\n"), "u>a[END]\na>⟦b[END]⟧\nu>c[END]\na>⟦d[END]⟧\n");
    assert_eq!(with(" </s>"), "u>a </s>a>⟦b </s>⟧u>c </s>a>⟦d </s>⟧");
    assert_eq!(with("\n<s>"), "u>a\n<s>a>⟦b\n<s>⟧u>c\n<s>a>⟦d\n<s>⟧");
    assert_eq!(with("\n"), "u>a\na>⟦b⟧\nu>c\na>⟦d⟧\n");
}

#[test]
fn generation_blocks_say_what_is_trained_and_the_end_of_the_turn_is_too() {
    for block in [
        "!{{ m.content }}<|end|>{%- endgeneration %}",
        "!{{ m.content }}{% endgeneration %}<|end|>",
    ] {
        let template = format!(
            "{{% for m in messages %}}\n  {{% if m.role == 'user' %}}\n{{{{ m.content }}}}\n  {{% else %}}\n\
             {{% generation -%}}  {block}{{% endif %}}\n{{% endfor %}}\n"
        );
        assert_eq!(marked(&template, chat(&["a", "b", "c", "d"])), "a\n⟦!b<|end|>⟧c\n⟦!d<|end|>⟧");
        let [prompt, completion] = [chat(&["a", "b", "c"]), json!("d")];
        let row = json!({"prompt": prompt["messages"], "completion": completion});
        assert_eq!(marked(&template, row), "a\n!b<|end|>c\n⟦!d<|end|>⟧");
    }
}

/// The right-hand sides are what transformers renders.
#[test]
fn templates_have_pythons_methods_and_transformers_functions() {
    for (expression, expected) in [
        ("' a b '.strip().upper().split(' ')", "['A', 'B']"),
        ("'a.b.c'.rsplit('.', 1)[0].removeprefix('a') ~ 'k=v'.partition('=')[2]", ".bv"),
        ("strftime_now('%d %b %Y, %B %-d')", "06 Jul 2024, July 6"),
        (
            "{'z': [1, 0.00001, none], 'é': '<\"'} | tojson",
            r#"{"z": [1, 1e-05, null], "é": "<\""}"#,
        ),
        (
            "{'z': [], 'é': [true]} | tojson(indent=1, ensure_ascii=true)",
            "{\n \"z\": [],\n \"\\u00e9\": [\n  true\n ]\n}",
        ),
        (
            "{'b': 1, 'a': 2.0} | tojson(sort_keys=true, separators=(',', ':'))",
            r#"{"a":2.0,"b":1}"#,
        ),
        (
            "[tools is none, tools is iterable, 'a' is sequence, pad_token is defined]",
            "[True, False, True, False]",
        ),
    ] {
        let template = format!("{{{{ {expression} }}}}|{{{{ messages[-1].content }}}}");
        assert_eq!(marked(&template, chat(&["a", "b"])), format!("{expected}|⟦b⟧"));
    }
}

#[test]
fn tools_and_calls_reach_the_template_with_their_keys_in_order() {
    let fixture = Fixture::new();
    let with_tools = "{{ tools | tojson }}{% for m in messages %}{{ m.role[0] }}:\
        {% if m.role == 'tool' %}{{ messages[loop.index0 - 1].tool_calls[0].name }}={% endif %}\
        {{ m.tool_calls | tojson if m.tool_calls else m.content }}<|end|>{% endfor %}\
        {{ 'a:' if add_generation_prompt }}";
    fixture.configure(json!([{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": with_tools}]));
    let row = r#"{"tools": [{"name": "f", "about": "g"}], "messages": [{"role": "user", "content": "a"},
        {"role": "assistant", "content": null, "tool_calls": [{"name": "f", "arguments": {"x": 1}}]},
        {"role": "tool", "content": "2"}, {"role": "assistant", "content": "b"}]}"#;
    fixture.write("a.json", format!("[{row}, {}]", chat(&["c", "d"])));
    assert_eq!(
        fixture.documents("a.json", ""),
        [
            r#"[{"name": "f", "about": "g"}]u:a<|end|>a:⟦[{"name": "f", "arguments": {"x": 1}}]<|end|>⟧t:f=2<|end|>a:⟦b<|end|>⟧"#,
            "<s>user: c<|end|>\nassistant: ⟦d<|end|>⟧\n"
        ]
    );
}

/// Mistral's templates list the tools before the last question, and insist on alternating turns.
#[test]
fn calls_are_found_though_what_comes_before_them_moves() {
    let template = "{% for m in messages %}\
        {% if m.role == 'tool' and not messages[loop.index0 - 1].tool_calls %}\
        {{ raise_exception('No call!') }}{% endif %}\
        {% if m == messages | selectattr('role', 'eq', 'user') | list | last %}[tools]{% endif %}\
        {{ 'call ' ~ m.tool_calls[0].name if m.tool_calls else m.content }}\
        {{ '</s>' if m.role == 'assistant' else ';' }}{% endfor %}";
    let call = json!({"role": "assistant", "tool_calls": [{"name": "f"}]});
    let (result, mut row) = (json!({"role": "tool", "content": "1"}), chat(&["a", "b", "c", "d"]));
    let turns = [call.clone(), result.clone(), call, result];
    row["messages"].as_array_mut().unwrap().splice(1..1, turns);
    assert_eq!(marked(template, row), "a;⟦call f</s>⟧1;⟦call f</s>⟧1;⟦b</s>⟧[tools]c;⟦d</s>⟧");
}

#[test]
fn a_call_that_the_template_leaves_out_is_refused_and_never_learned_as_silence() {
    let fixture = Fixture::new();
    let mut row = chat(&["a", "", "b", "c"]);
    row["messages"][1]["tool_calls"] = json!([{"name": "f"}]);
    fixture.write_rows("a.jsonl", [row]);
    fixture.assert_refused(fixture.corpus("a.jsonl", ""), &["tool call in message 2"]);
    let accepted = fixture.documents("a.jsonl", "accept_dropped_answers = true");
    assert_eq!(accepted[0].matches('⟦').count(), 1);
}

#[test]
fn a_block_that_ends_its_own_turn_does_not_take_in_the_start_of_the_next() {
    let template = "{% for m in messages %}<s>{% if m.role == 'user' %}{{ m.content }}{% else %}\
        {% generation %}{{ m.content }}{{ '</s>' if loop.last else '<|end|>' }}{% endgeneration %}\
        {% endif %}{% endfor %}";
    assert_eq!(marked(template, chat(&["a", "b", "c", "d"])), "<s>a<s>⟦b<|end|>⟧<s>c<s>⟦d</s>⟧");
}

#[test]
fn every_shape_of_row_gives_the_same_conversation() {
    let turns = chat(&["a\n\nb", "c"])["messages"].take();
    let parts = json!([{"type": "text", "text": "a\n\n"}, {"type": "text", "text": "b"}]);
    for row in [
        json!({"messages": turns, "prompt": "unused", "text": "unused"}),
        json!({"Messages": turns.to_string(), "tools": null}),
        json!({"messages": [{"role": "User", "content": parts, "name": null}, turns[1]]}),
        json!({"conversations": [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]}),
        json!({"prompt": [turns[0]], "completion": [turns[1]]}),
        json!({"instruction": "a", "input": "b", "output": "c", "text": "unused"}),
        json!({"instruction": "a\n\nb", "input": "", "output": "c", "messages": null}),
    ] {
        assert_eq!(marked(TEMPLATE, row), "<s>user: a\n\nb<|end|>\nassistant: ⟦c<|end|>⟧\n");
    }
}

#[test]
fn a_prompt_and_a_turn_of_no_weight_are_not_trained_on() {
    assert_eq!(marked("", json!({"prompt": "Well? ", "completion": "yes"})), "<s>Well?⟦ yes</s>⟧");
    let mut row = chat(&["a", "b", "c", "d"]);
    (row["messages"][1]["weight"], row["system"]) = (json!(0), json!("s"));
    assert_eq!(
        marked(TEMPLATE, row),
        "<s>system: s<|end|>\nuser: a<|end|>\nassistant: b<|end|>\nuser: c<|end|>\nassistant: ⟦d<|end|>⟧\n"
    );
}

#[test]
fn a_template_comes_from_the_job_or_else_its_own_file_or_else_the_config() {
    let fixture = Fixture::new();
    fixture.write_rows("a.jsonl", [chat(&["a", "b"])]);
    fixture.configure(Value::Null);
    fixture.assert_refused(
        fixture.corpus("a.jsonl", ""),
        &["no chat template", "`data.chat_template`"],
    );
    fixture.configure(json!(TEMPLATE));
    fixture.write("chat_template.jinja", "\u{feff}file\r\n{{ messages[1].content }}\r\n");
    fixture.write("own.jinja", "own {{ messages[1].content }}");
    assert_eq!(fixture.documents("a.jsonl", ""), ["file\n⟦b⟧"]);
    assert_eq!(fixture.documents("a.jsonl", "chat_template = 'own.jinja'"), ["own ⟦b⟧"]);
}

#[test]
fn a_template_that_refuses_a_row_is_quoted_with_the_rows_line() {
    let fixture = Fixture::new();
    fixture.write_rows("a.jsonl", [chat(&["a", "b"]), chat(&["a", "b", "c"])]);
    fixture.configure(json!(
        "{{ raise_exception('Too many!') if messages | length > 2 }}{{ messages[1].content }}"
    ));
    fixture.assert_refused(fixture.corpus("a.jsonl", ""), &["a.jsonl, line 2", "Too many!"]);
    fixture.configure(json!("\n{% if %}"));
    fixture.assert_refused(fixture.corpus("a.jsonl", ""), &["chat template", "its line 2"]);
}

/// The tokens are those of transformers 5.
#[test]
fn text_is_split_by_the_rules_of_the_tokenizers_class() {
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    let digits = json!({"type": "Digits", "individual_digits": true});
    let gpt2 = json!({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [digits, bytes]}});
    let llama = json!({"normalizer": {"type": "Prepend", "prepend": "▁"}});
    for (mut file, class, expected) in [
        (gpt2.clone(), "TokenizersBackend", "1 1 </s> 1"),
        (gpt2, "GPT2Tokenizer", "11 </s> 1"),
        (llama.clone(), "TokenizersBackend", "▁ 11 </s> ▁ 1"),
        (llama, "LlamaTokenizerFast", "▁ 11 </s> 1"),
    ] {
        let (fixture, vocab) = (Fixture::new(), json!({"</s>": 0, "1": 1, "11": 2, "▁": 3}));
        file["model"] = json!({"type": "BPE", "vocab": vocab, "merges": ["1 1"]});
        fixture.write("tokenizer.json", file.to_string());
        let config = json!({"tokenizer_class": class, "eos_token": "</s>"});
        fixture.write("tokenizer_config.json", config.to_string());
        let codec = fixture.codec("");
        assert_eq!(codec.decode(&codec.prompt("11</s>1", false).unwrap()), expected, "{class}");
    }
}

#[test]
fn the_end_of_a_document_may_be_named_only_by_the_models_config() {
    let fixture = Fixture::for_onnx();
    fixture.write_rows("a.jsonl", [json!({"prompt": "a", "completion": "b"})]);
    fixture.write("tokenizer_config.json", "{}");
    fixture
        .assert_refused(fixture.corpus("a.jsonl", ""), &["`eos_token`", "tokenizer_config.json"]);
    fixture.write("config.json", r#"{"eos_token_id": [2, 1]}"#);
    assert_eq!(fixture.documents("a.jsonl", ""), ["<s>a⟦b<|end|>⟧"]);
}
