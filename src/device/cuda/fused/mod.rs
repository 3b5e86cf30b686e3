//! Writes a [`Kernel`] as CUDA source, in the loops of `kernels/fused.cuh`.
//!
//! These kernels are bound by memory, so a thread asks for all its vectors before it uses any.
//! That also orders every load before the stores that may share its memory. Each value is computed
//! in the outermost loop in which it does not change.

mod access;
mod expression;
mod layout;
mod values;

use access::{is_streamed, is_vector};
use expression::{displacement, position};
pub use layout::ThreadLayout;
use values::{KnownComparison, RegisterValues};

use super::code::{ArgumentOffset, Code, KernelLaunch, prelude, type_name};
use crate::compile::{Access, Extent, Instruction, Kernel, Register, Store, Varies, Write};
use crate::graph::Reduction;

/// Appends a formatted line to a [`SourceWriter`].
macro_rules! emit {
    ($writer:expr, $($format:tt)*) => {{
        let line = format!($($format)*);
        $writer.line(&line)
    }};
}

pub fn generate(kernel: &Kernel, layout: ThreadLayout) -> Code {
    let mut writer = SourceWriter::new(kernel, layout);
    writer.text = prelude_of(kernel);
    writer.constants(0, layout.height * layout.depth);
    let residents = match layout.residents {
        1 => String::new(),
        residents => format!(", {residents}"),
    };
    emit!(writer, "KERNEL(THREADS{residents}) fused({}) {{", writer.parameters());
    writer.line("AWAIT_INPUTS");
    writer.line("const Block block = Block::launched();");
    writer.body(layout.groups * layout.height * layout.depth >= kernel.rows);
    let mut code = writer.finished();
    let launch = KernelLaunch::new(c"fused", layout.tiles * layout.groups, layout.threads());
    code.launches.insert(0, launch);
    code
}

/// The kernel as a product's epilogue, for the threads from `first_thread` on and tiles of so many
/// rows. The first argument is the tile. The source, which lacks its [`prelude_of`], has the functions
/// `prefetch` and `run` of a `Block`. The only launch finishes any column sums, and takes the same
/// arguments.
pub fn generate_epilogue(
    kernel: &Kernel,
    layout: ThreadLayout,
    first_thread: usize,
    tile_rows: usize,
) -> Code {
    let mut writer = SourceWriter::new(kernel, layout);
    writer.constants(first_thread, tile_rows);
    emit!(writer, "INLINE void prefetch(Block block, {}) {{", writer.parameters());
    writer.line("const Index left = block.left + lane() * WIDTH;");
    for (_, argument, access) in writer.loads(&Vec::from_iter(writer.registers())) {
        if argument > 0 && is_streamed(kernel, access) {
            let at = position(access, "column");
            emit!(writer, "EACH_BAND EACH_ROW EACH_CHUNK prefetch_line(a{argument} + {at});");
        }
    }
    writer.line("}");
    emit!(writer, "INLINE void run(Block block, {}) {{", writer.parameters());
    writer.body(false);
    writer.finished()
}

/// The types and functions that the kernel's source needs.
pub fn prelude_of(kernel: &Kernel) -> String {
    let casts = kernel.instructions.iter().filter_map(|instruction| match instruction {
        Instruction::Cast(dtype, _) => Some(dtype),
        _ => None,
    });
    prelude(kernel.arguments.iter().chain(casts).copied())
        + include_str!("../../../../kernels/scalar.cuh")
}

pub fn pointer_type(kernel: &Kernel, argument: usize) -> String {
    let qualifier = if kernel.writes(argument) { "" } else { "const " };
    format!("{qualifier}{}*", type_name(kernel.arguments[argument]))
}

/// An `Instruction::Reduce`.
#[derive(Clone, Copy)]
struct RowReduction {
    result: Register,
    reduction: Reduction,
    operand: Register,
}

/// Writes one kernel's source. In that text, register 3 is `r3`. A load of it lies in `p3`, and a
/// reduction into it goes through `x3`. Argument 3 is `a3`. Store 3's values gather in `o3`, and
/// column sum 3 in `s3`.
struct SourceWriter<'k> {
    kernel: &'k Kernel,
    layout: ThreadLayout,
    values: RegisterValues<'k>,
    /// How many barriers the threads of one row pass.
    row_barriers: usize,
    text: String,
    indent: usize,
}

impl<'k> SourceWriter<'k> {
    fn new(kernel: &'k Kernel, layout: ThreadLayout) -> Self {
        Self {
            kernel,
            layout,
            values: RegisterValues::new(kernel, layout.width),
            row_barriers: 0,
            text: String::new(),
            indent: 0,
        }
    }

    /// The source so far, with the launch that finishes its column sums if they need one.
    fn finished(mut self) -> Code {
        let (kernel, sums) = (self.kernel, self.column_sums().len());
        let operands = ArgumentOffset::whole_arguments(kernel.arguments.len());
        let mut code = Code::new(String::new(), operands, Vec::new());
        if sums > 0 && self.leaves_partial_sums() {
            self.finishing_function();
            let [lanes, height] = self.layout.finishing_block(kernel.columns);
            code.launches.push(KernelLaunch::new(
                c"finish",
                kernel.columns.div_ceil(lanes),
                lanes * height,
            ));
            let padded_columns = kernel.columns.next_multiple_of(self.layout.width);
            code.workspace_bytes = sums * self.layout.groups * padded_columns * size_of::<f32>();
        }
        Code { source: self.text, ..code }
    }

    fn constants(&mut self, first_thread: usize, group_rows: usize) {
        let [finish_lanes, finish_height] = self.layout.finishing_block(self.kernel.columns);
        let ThreadLayout { width, chunks, depth, lanes, height, tiles, groups, .. } = self.layout;
        let Kernel { rows, columns, .. } = self.kernel;
        let (signed, unsigned) =
            if self.values.needs_64_bits { ("i64", "u64") } else { ("int", "u32") };
        emit!(self, "typedef {signed} Index;");
        emit!(self, "typedef {unsigned} Unsigned;");
        emit!(self, "constexpr Index ROWS = {rows}, COLUMNS = {columns};");
        emit!(
            self,
            "constexpr Index TILES = {tiles}, GROUPS = {groups}, GROUP_ROWS = {group_rows};"
        );
        emit!(self, "constexpr int WIDTH = {width}, CHUNKS = {chunks}, DEPTH = {depth};");
        emit!(
            self,
            "constexpr int LANES = {lanes}, HEIGHT = {height}, FIRST_THREAD = {first_thread};"
        );
        emit!(
            self,
            "constexpr int FINISH_LANES = {finish_lanes}, FINISH_HEIGHT = {finish_height};"
        );
        self.text += include_str!("../../../../kernels/fused.cuh");
    }

    /// The rest of a function that has the `block`.
    fn body(&mut self, has_one_band: bool) {
        self.line("const Index left = block.left + lane() * WIDTH;");
        self.line("int turn = 0;");
        self.define_all(|values, r| values.varies[r] == Varies::default());
        for (sum, _) in self.column_sums() {
            if self.layout.rereads {
                emit!(self, "float* const s{sum} = share(partials, {sum}, block.group);");
                emit!(self, "const float zeros{sum}[WIDTH] = {{}};");
                emit!(
                    self,
                    "EACH_SPAN EACH_CHUNK store<false, WIDTH>(s{sum} + column, zeros{sum});"
                );
            } else {
                emit!(self, "float s{sum}[CHUNKS][WIDTH] = {{}};");
            }
        }
        self.line("EACH_BAND {");
        if !self.layout.rereads {
            self.stream_in(&self.registers().collect::<Vec<_>>(), "EACH_ROW EACH_CHUNK {");
        }
        self.line("EACH_ROW {");
        self.row();
        self.line("}");
        if has_one_band {
            self.line("break;");
        }
        self.line("}");
        if self.row_barriers > 0 {
            emit!(self, "pass_barriers_of_missing_row<{}>();", self.row_barriers);
        }
        let held_sums = if self.layout.rereads { Vec::new() } else { self.column_sums() };
        for (sum, store) in held_sums {
            let keep = match self.leaves_partial_sums() {
                true => format!("share(partials, {sum}, block.group)[column] = total;"),
                false => store_sum(store, "total"),
            };
            emit!(self, "sum_block(block, s{sum}, [&](Index column, float total) {{ {keep} }});");
        }
        self.line("}");
    }

    fn finishing_function(&mut self) {
        let sums = self.column_sums();
        emit!(self, "KERNEL(FINISH_LANES * FINISH_HEIGHT) finish({}) {{", self.parameters());
        self.line("AWAIT_INPUTS");
        emit!(
            self,
            "sum_shares<{}>(partials, [&](Index column, const float* totals) {{",
            sums.len()
        );
        for (sum, store) in sums {
            self.line(&store_sum(store, &format!("totals[{sum}]")));
        }
        self.line("});");
        self.line("}");
    }

    /// Every pass over one row. The stores join the last pass that reduces, if they can.
    fn row(&mut self) {
        let (by_row, by_column): (Vec<_>, Vec<_>) =
            self.kernel.stores.iter().partition(|store| store.extent == Extent::Row);
        let rounds = self.values.passes.iter().copied().max().unwrap_or(0);
        let ready = by_column.iter().map(|store| self.values.passes[store.value]);
        let storing_pass = ready.fold(rounds.saturating_sub(1), usize::max);
        for pass in 0..=rounds {
            let by_row_alone = Varies { by_row: true, by_column: false };
            self.define_all(|values, r| {
                values.varies[r] == by_row_alone && values.passes[r] == pass
            });
            let reductions = self.reductions(pass);
            for &RowReduction { result: r, reduction, .. } in &reductions {
                let ty = type_name(self.values.dtypes[r]);
                let identity = self.values.identity(r, reduction);
                emit!(self, "__shared__ Exchange<{ty}> x{r};");
                emit!(self, "{ty} r{r} = {identity};");
            }
            self.pass(&reductions, if pass == storing_pass { &by_column } else { &[] });
            self.exchange(&reductions);
        }
        if self.kernel.columns > 1 && access::overwrites_row_loads(self.kernel) {
            self.row_barrier();
        }
        for store in by_row {
            let add = store.write == Write::Add;
            let value = store.value;
            let Access { offset, rows, .. } = &store.access;
            let to = format!("a{} + ({offset}{})", store.argument, displacement(rows, "row"));
            emit!(self, "if (left == 0) store<{add}>({to}, r{value});");
        }
        self.line("turn ^= 1;");
    }

    fn pass(&mut self, reductions: &[RowReduction], stores: &[&Store]) {
        let results = reductions.iter().map(|x| x.operand).chain(stores.iter().map(|x| x.value));
        let results: Vec<_> = results.collect();
        if results.is_empty() {
            return;
        }
        let needed = self.values.needed_by_column(&results);
        if self.layout.rereads {
            self.line("EACH_SPAN {");
            self.stream_in(&needed, "EACH_CHUNK {");
        }
        self.line("EACH_CHUNK {");
        for (r, argument, access) in self.loads(&needed) {
            if !is_streamed(self.kernel, access) {
                emit!(self, "{};", self.holder(r, argument, access, ""));
                self.fetch(&format!("p{r}"), argument, access);
            }
        }
        for (index, store) in stores.iter().enumerate() {
            emit!(self, "{} o{index}[WIDTH] = {{}};", type_name(self.values.dtypes[store.value]));
        }
        // A long row is bound by arithmetic, and only a few of its chunks hold a label or an edge.
        let known: Vec<_> =
            needed.iter().filter_map(|&r| self.values.known_comparison(r)).collect();
        let is_ragged = !self.kernel.columns.is_multiple_of(self.layout.width);
        if self.layout.rereads && (is_ragged || !known.is_empty()) {
            let conditions = known.iter().map(|comparison| format!(" && {}", comparison.condition));
            emit!(self, "if (is_whole(column){}) EACH_OF_WHOLE {{", String::from_iter(conditions));
            self.element(&needed, &known, reductions, stores);
            self.line("} else EACH_ELEMENT {");
        } else {
            self.line("EACH_ELEMENT {");
        }
        self.element(&needed, &[], reductions, stores);
        self.line("}");
        self.store_chunks(stores);
        self.line("}");
        if self.layout.rereads {
            self.line("}");
        }
    }

    fn element(
        &mut self,
        needed: &[Register],
        known: &[KnownComparison],
        reductions: &[RowReduction],
        stores: &[&Store],
    ) {
        for &r in needed {
            match known.iter().find(|comparison| comparison.register == r) {
                Some(comparison) => self.define(r, &comparison.value.to_string()),
                None => self.define(r, &self.values.expression(r)),
            }
        }
        for RowReduction { result: r, reduction, operand: x } in reductions {
            emit!(self, "r{r} = {reduction:?}()(r{r}, r{x});");
        }
        for (index, store) in stores.iter().enumerate() {
            emit!(self, "o{index}[i] = r{};", store.value);
        }
    }

    fn store_chunks(&mut self, stores: &[&Store]) {
        let mut sum = 0;
        for (index, &Store { argument, access, extent, write, .. }) in stores.iter().enumerate() {
            let add = *write == Write::Add;
            if *extent == Extent::ColumnSum {
                match self.layout.rereads {
                    true => emit!(self, "store<true, WIDTH>(s{sum} + column, o{index});"),
                    false => emit!(self, "EACH_ELEMENT s{sum}[k][i] += o{index}[i];"),
                }
                sum += 1;
            } else if is_vector(access, self.layout.width) {
                let at = position(access, "column");
                emit!(self, "store_chunk<{add}>(a{argument} + {at}, o{index}, column);");
            } else {
                let at = self.values.element_position(access);
                emit!(self, "EACH_ELEMENT store<{add}>(a{argument} + {at}, o{index}[i]);");
            }
        }
    }

    /// Turns each thread's part of these reductions into the row's result, with one barrier.
    fn exchange(&mut self, reductions: &[RowReduction]) {
        for RowReduction { result: r, reduction, .. } in reductions {
            emit!(self, "x{r}.offer(r{r}, turn, {reduction:?}());");
        }
        if !reductions.is_empty() && self.layout.lanes > 32 {
            self.row_barrier();
        }
        for &RowReduction { result: r, reduction, .. } in reductions {
            let identity = self.values.identity(r, reduction);
            emit!(self, "r{r} = x{r}.result(r{r}, {identity}, turn, {reduction:?}());");
        }
    }

    fn row_barrier(&mut self) {
        self.row_barriers += 1;
        self.line("row_barrier();");
    }

    /// Asks for all the streamed loads among `registers`, within the loops that `opening` starts.
    fn stream_in(&mut self, registers: &[Register], opening: &str) {
        let mut loads = self.loads(registers);
        loads.retain(|(_, _, access)| is_streamed(self.kernel, access));
        for &(r, argument, access) in &loads {
            emit!(self, "{};", self.holder(r, argument, access, "[DEPTH][CHUNKS]"));
        }
        self.line(opening);
        for &(r, argument, access) in &loads {
            self.fetch(&format!("p{r}[u][k]"), argument, access);
        }
        self.line("}");
    }

    /// Declares what holds a load's values for one chunk, or an `array` of chunks.
    fn holder(&self, r: Register, argument: usize, access: &Access, array: &str) -> String {
        let ty = type_name(self.kernel.arguments[argument]);
        match is_vector(access, self.layout.width) {
            true => format!("Pack<{ty}, WIDTH> p{r}{array}"),
            false => format!("Pack<{ty}, 1> p{r}{array}[WIDTH]"),
        }
    }

    fn fetch(&mut self, holder: &str, argument: usize, access: &Access) {
        let load = format!("load<{}>", !is_streamed(self.kernel, access));
        if is_vector(access, self.layout.width) {
            emit!(self, "{holder}.{load}(a{argument} + {});", position(access, "column"));
        } else {
            let at = self.values.element_position(access);
            emit!(self, "EACH_ELEMENT {holder}[i].{load}(a{argument} + {at});");
        }
    }

    fn define_all(&mut self, wanted: impl Fn(&RegisterValues, Register) -> bool) {
        for r in self.registers() {
            if wanted(&self.values, r)
                && !matches!(self.kernel.instructions[r], Instruction::Reduce(..))
            {
                self.define(r, &self.values.expression(r));
            }
        }
    }

    fn define(&mut self, r: Register, value: &str) {
        emit!(self, "const {} r{r} = {value};", type_name(self.values.dtypes[r]));
    }

    fn loads(&self, registers: &[Register]) -> Vec<(Register, usize, &'k Access)> {
        let load = |&r: &Register| match &self.kernel.instructions[r] {
            Instruction::Load(argument, access) => Some((r, *argument, access)),
            _ => None,
        };
        registers.iter().filter_map(load).collect()
    }

    /// The reductions that are computed in `pass`.
    fn reductions(&self, pass: usize) -> Vec<RowReduction> {
        let reduction = |r: Register| match self.kernel.instructions[r] {
            Instruction::Reduce(reduction, x) if self.values.passes[x] == pass => {
                Some(RowReduction { result: r, reduction, operand: x })
            }
            _ => None,
        };
        self.registers().filter_map(reduction).collect()
    }

    fn column_sums(&self) -> Vec<(usize, &'k Store)> {
        self.kernel
            .stores
            .iter()
            .filter(|store| store.extent == Extent::ColumnSum)
            .enumerate()
            .collect()
    }

    /// Whether column sums need a second launch.
    fn leaves_partial_sums(&self) -> bool {
        self.layout.groups > 1 || self.layout.rereads
    }

    fn registers(&self) -> std::ops::Range<Register> {
        0..self.kernel.instructions.len()
    }

    fn parameters(&self) -> String {
        let parameter = |index| format!("{} a{index}, ", pointer_type(self.kernel, index));
        (0..self.kernel.arguments.len()).map(parameter).collect::<String>() + "float* partials"
    }

    fn line(&mut self, line: &str) {
        self.indent -= usize::from(line.starts_with('}'));
        self.text.extend(["    ".repeat(self.indent).as_str(), line, "\n"]);
        self.indent += usize::from(line.ends_with('{'));
    }
}

fn store_sum(store: &Store, total: &str) -> String {
    let Store { argument, access: Access { offset, columns, .. }, write, .. } = store;
    let at = displacement(columns, "column");
    format!("store<{}>(a{argument} + ({offset}{at}), {total});", *write == Write::Add)
}
