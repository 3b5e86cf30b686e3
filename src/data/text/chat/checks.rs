//! Puts a [check](super::values) after each expression of a template that can build a list or an
//! object.
//!
//! minijinja has no hook for its operators, so the checks are written into the template's source, as
//! filters. They add no line, so errors keep their line numbers.

use minijinja::machinery::ast::{BinOpKind, Call, CallArg, Expr, Macro, Stmt};
use minijinja::machinery::{Token, parse, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Error, ErrorKind};

use super::values::{CHECK, CHECK_PART};

/// The most names and operators in a tag, and the most `elif`s in a template. minijinja compiles a
/// chain of either by recursion.
const LONGEST_CHAIN: usize = 512;

/// The `source` of the template `name`, with the checks added.
pub fn with_checks(source: &str, name: &str, syntax: &SyntaxConfig) -> Result<String, Error> {
    require_short_chains(source, syntax)?;
    let mut edits = Edits { source, insertions: Vec::new() };
    edits.statement(&parse(source, name, syntax.clone())?);
    edits.insertions.sort_by_key(|insertion| insertion.offset);
    let mut checked = String::new();
    let mut copied = 0;
    for Insertion { offset, text } in edits.insertions {
        checked.extend([&source[copied..offset], &text]);
        copied = offset;
    }
    Ok(checked + &source[copied..])
}

fn require_short_chains(source: &str, syntax: &SyntaxConfig) -> Result<(), Error> {
    let mut in_tag = 0;
    let mut elifs = 0;
    // The parser reports what cannot be read.
    for (token, span) in tokenize(source, false, syntax.clone()).map_while(Result::ok) {
        match token {
            Token::BlockStart | Token::VariableStart => in_tag = 0,
            Token::Str(_) | Token::String(_) | Token::Int(_) | Token::Float(_) => {}
            Token::Comma | Token::Colon => {}
            Token::Ident("elif") => elifs += 1,
            _ => in_tag += 1,
        }
        if in_tag.max(elifs) > LONGEST_CHAIN {
            let line = span.start_line;
            let what = format!("line {line} has a chain of over {LONGEST_CHAIN} terms or `elif`s");
            return Err(Error::new(ErrorKind::SyntaxError, what));
        }
    }
    Ok(())
}

/// What is to be added to a source. Insertions at one offset are made in their order here.
struct Edits<'a> {
    source: &'a str,
    insertions: Vec<Insertion>,
}

struct Insertion {
    offset: usize,
    text: String,
}

impl Edits<'_> {
    fn insert(&mut self, offset: u32, text: impl Into<String>) {
        self.insertions.push(Insertion { offset: offset as usize, text: text.into() });
    }

    fn statements(&mut self, statements: &[Stmt]) {
        statements.iter().for_each(|statement| self.statement(statement));
    }

    fn statement(&mut self, statement: &Stmt) {
        match statement {
            Stmt::Template(x) => self.statements(&x.children),
            Stmt::Block(x) => self.statements(&x.body),
            Stmt::EmitExpr(x) => self.expression(&x.expr),
            Stmt::Import(x) => self.expression(&x.expr),
            Stmt::FromImport(x) => self.expression(&x.expr),
            Stmt::Extends(x) => self.expression(&x.name),
            Stmt::Include(x) => self.expression(&x.name),
            Stmt::Do(x) => self.call(&x.call),
            Stmt::Macro(x) => self.definition(x),
            Stmt::CallBlock(x) => {
                self.call(&x.call);
                self.definition(&x.macro_decl);
            }
            Stmt::ForLoop(x) => {
                self.expressions(x.filter_expr.iter().chain([&x.iter]));
                self.statements(&x.body);
                self.statements(&x.else_body);
            }
            Stmt::IfCond(x) => {
                self.expression(&x.expr);
                self.statements(&x.true_body);
                self.statements(&x.false_body);
            }
            Stmt::WithBlock(x) => {
                self.expressions(x.assignments.iter().map(|(_, value)| value));
                self.statements(&x.body);
            }
            Stmt::AutoEscape(x) => {
                self.expression(&x.enabled);
                self.statements(&x.body);
            }
            Stmt::FilterBlock(x) => {
                self.expression(&x.filter);
                self.statements(&x.body);
            }
            Stmt::SetBlock(x) => {
                if let Some(filter) = &x.filter {
                    self.operands(filter);
                    self.insert(end(filter), format!("|{CHECK_PART}"));
                }
                self.statements(&x.body);
            }
            Stmt::Set(x) => {
                let is_into_namespace = matches!(x.target, Expr::GetAttr(_));
                // A tuple may have no brackets here, so it is found by its place in the statement.
                if is_into_namespace && !is_scalar(&x.expr) || matches!(x.expr, Expr::Tuple(_)) {
                    let span = x.span();
                    let target = self.source[span.start_offset as usize..].find('=');
                    let target_bytes = target.expect("an assignment has its sign") as u32;
                    self.insert(span.start_offset + target_bytes + 1, "(");
                    self.operands(&x.expr);
                    self.insert(span.end_offset, format!(")|{CHECK_PART}"));
                } else {
                    self.expression(&x.expr);
                }
            }
            Stmt::EmitRaw(_) | Stmt::Continue(_) | Stmt::Break(_) => {}
        }
    }

    fn definition(&mut self, definition: &Macro) {
        self.expressions(&definition.defaults);
        self.statements(&definition.body);
    }

    fn call(&mut self, call: &Call) {
        self.expression(&call.expr);
        self.expressions(call.args.iter().map(argument));
    }

    fn expressions<'e, 's: 'e>(&mut self, expressions: impl IntoIterator<Item = &'e Expr<'s>>) {
        expressions.into_iter().for_each(|expression| self.expression(expression));
    }

    fn expression(&mut self, expression: &Expr) {
        match expression {
            Expr::Filter(_) => {
                self.operands(expression);
                self.insert(end(expression), format!("|{CHECK}"));
            }
            Expr::BinOp(x)
                if matches!(x.op, BinOpKind::Add | BinOpKind::Mul) && !is_scalar(expression) =>
            {
                self.insert(start(expression), "((");
                self.operands(expression);
                self.insert(end(expression), format!(")|{CHECK})"));
            }
            Expr::List(_) | Expr::Tuple(_) | Expr::Map(_) | Expr::Call(_) | Expr::Slice(_) => {
                self.check_term(expression)
            }
            _ => self.operands(expression),
        }
    }

    /// Checks an expression that binds more tightly than a filter.
    fn check_term(&mut self, term: &Expr) {
        self.insert(start(term), "(");
        self.operands(term);
        self.insert(end(term), format!("|{CHECK})"));
    }

    /// Adds the checks within `expression`, but none for its own value.
    fn operands(&mut self, expression: &Expr) {
        match expression {
            Expr::Var(_) | Expr::Const(_) => {}
            Expr::UnaryOp(x) => self.expression(&x.expr),
            Expr::GetAttr(x) => self.expression(&x.expr),
            Expr::GetItem(x) => self.expressions([&x.expr, &x.subscript_expr]),
            Expr::List(x) => self.expressions(&x.items),
            Expr::Tuple(x) => self.expressions(&x.items),
            Expr::Map(x) => self.expressions(x.keys.iter().chain(&x.values)),
            Expr::Call(x) => self.call(x),
            Expr::Filter(x) => self.expressions(x.expr.iter().chain(x.args.iter().map(argument))),
            Expr::Compare(x) => self.expressions(x.ops.iter().map(|x| &x.expr).chain([&x.expr])),
            Expr::IfExpr(x) => {
                self.expressions(x.false_expr.iter().chain([&x.true_expr, &x.test_expr]))
            }
            Expr::Slice(x) => {
                self.expression(&x.expr);
                self.expressions([&x.start, &x.stop, &x.step].into_iter().flatten());
            }
            Expr::BinOp(x) => {
                // A long sum is checked once, since the parser limits how deeply brackets nest.
                match (&x.op, &x.left) {
                    (BinOpKind::Add, Expr::BinOp(left)) if matches!(left.op, BinOpKind::Add) => {
                        self.operands(&x.left)
                    }
                    _ => self.expression(&x.left),
                }
                self.expression(&x.right);
            }
            Expr::Test(x) => {
                self.expression(&x.expr);
                for value in x.args.iter().map(argument) {
                    // In `x is in y.split()[0]`, a bracket that opens the argument must span all of it.
                    match value {
                        Expr::GetAttr(_) | Expr::GetItem(_) => self.check_term(value),
                        _ => self.expression(value),
                    }
                }
            }
        }
    }
}

/// Whether `expression` can only be a string, a number or the like. That spares most of an ordinary
/// template its checks.
fn is_scalar(expression: &Expr) -> bool {
    match expression {
        Expr::Const(_) => true,
        Expr::BinOp(x) if matches!(x.op, BinOpKind::Add) => {
            is_scalar(&x.right) || is_scalar(&x.left)
        }
        Expr::BinOp(x) => matches!(x.op, BinOpKind::Concat),
        _ => false,
    }
}

fn argument<'e, 's>(argument: &'e CallArg<'s>) -> &'e Expr<'s> {
    match argument {
        CallArg::Pos(x) | CallArg::Kwarg(_, x) | CallArg::PosSplat(x) | CallArg::KwargSplat(x) => x,
    }
}

/// Where `expression` starts. In a chain such as `a.b()[0]`, only the first link's span starts there.
fn start(expression: &Expr) -> u32 {
    let links = std::iter::successors(Some(expression), |link| {
        subject(link).filter(|inner| subject(inner).is_some())
    });
    links.map(|link| link.span().start_offset).min().expect("there is a first link")
}

fn end(expression: &Expr) -> u32 {
    expression.span().end_offset
}

/// What an attribute, an index, a slice or a call applies to.
fn subject<'e, 's>(expression: &'e Expr<'s>) -> Option<&'e Expr<'s>> {
    match expression {
        Expr::GetAttr(x) => Some(&x.expr),
        Expr::GetItem(x) => Some(&x.expr),
        Expr::Slice(x) => Some(&x.expr),
        Expr::Call(x) => Some(&x.expr),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use minijinja::{Environment, Value};

    use super::super::{python, values};
    use super::*;

    fn render(source: &str) -> Result<String, Error> {
        let mut environment = Environment::new();
        python::imitate(&mut environment);
        values::add_checks(&mut environment);
        environment.render_str(source, Value::from_pairs([(values::MOST_BYTES, 1 << 20)]))
    }

    fn checked(source: &str) -> Result<String, Error> {
        with_checks(source, "test", &SyntaxConfig::default())
    }

    #[test]
    fn checks_change_no_text() {
        let setup = "{% set s = 'é b c' %}{% set x = [1, 2] %}{% set n = namespace(a=[], b=0) %}";
        for body in [
            "{{x+x+x}} {{x*2}} {{2*3+1}} {{-x|length}} {{-x.count(1)}} {{(x+x)[1:][::-1]|list}}",
            "{{ s.split()[1:][0].upper().lower() }} {{ (s.split())[0].upper() }} {{ (s).upper() }}",
            "{{ 1 is in[1] }} {{ 'b' is in s.split()[1] }} {{ 1 is in(x[:1]) }} {{ 1 not in(2,) }}",
            "{{ {'a': {'b': (1, [2])} }.a.items()|list }} {{ () }} {{ x[1:] is sequence }}",
            "{% set a, b = x, s, %}{% set c = (1, 2) %}{% set d = (x), 2 %}{{ a }}{{ b }}{{ c }}{{ d }}",
            "{%- set n.a = n.a + [s == s] if x else 0 -%} {% set n.b = n.b + 1 %}{{ n.a }}{{ n.b }}",
            "{% set n.a | upper | trim %} a {% endset %}{% filter upper %}{{ n.a }}b{% endfilter %}",
            "{% for a, b in [x, x] if a in x[:1] %}{{ loop.cycle(a, b) }}{% else %}-{% endfor %}",
            "{% for a in [[1], 2] recursive %}{{ loop(a) if a is sequence else a }}{% endfor %}",
            "{% macro f(a, b=[1]) %}{{ a.b }}{{ b }}{{ caller() }}{% endmacro %}\
             {% call f(n, b=x + x) %}{{ dict(a=x) }}{% endcall %}",
            "{% with a = range(3) %}{{ a }}{{ a|reverse|list }}{{ a[1] }}{{ a|length }}{% endwith %}",
            "{{ missing|default(missing) is defined }} {{ '%s-%d'|format(s, 1) }} {{ '{:>4}'.format(1) }}",
        ] {
            let source = [setup, body].concat();
            let checked = checked(&source).unwrap();
            assert_eq!(render(&checked).expect(&checked), render(&source).unwrap(), "{checked}");
        }
    }

    #[test]
    fn a_sum_of_text_is_not_checked() {
        let source = "{{ '<' + m.role + m.content ~ end }}{% set n.at = loop.index + 1 %}";
        assert_eq!(checked(source).unwrap(), source);
    }

    #[test]
    fn the_longest_chains_fit_on_a_threads_stack() {
        let chains = |length: usize| {
            [
                format!("{{{{ 'a'{} }}}}", "|trim".repeat(length / 2)),
                format!("{{{{ 1{} }}}}", " + 1".repeat(length)),
                format!("{{{{ {}1 }}}}", "- ".repeat(length)),
                format!("{{% if 0 %}}{}{{% endif %}}", "{% elif x %}".repeat(length)),
            ]
        };
        chains(LONGEST_CHAIN - 2).iter().for_each(|x| _ = render(&checked(x).unwrap()).unwrap());
        assert!(chains(100_000).iter().all(|source| checked(source).is_err()));
    }
}
