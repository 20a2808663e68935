//! The chart in `docs/benchmarks.md`.

use std::error::Error;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::contender::Contender;
use crate::rounds::Rounds;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/overhead.svg");
const OURS: RGBColor = RGBColor(0x2b, 0x6c, 0xb0);
const PEERS: RGBColor = RGBColor(0xa0, 0xae, 0xc0);

/// A bar for each contender's median throughput, with its confidence interval.
pub(crate) fn draw(rounds: &Rounds) -> Result<(), Box<dyn Error>> {
    let canvas = SVGBackend::new(PATH, (760, 460)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption("Throughput of healthy GETs, 64 in flight", ("sans-serif", 22))
        .margin(16)
        .margin_left(230)
        .x_label_area_size(48)
        .build_cartesian_2d(0.0..1.15, Contender::ALL.len() as f64 - 0.5..-0.5)?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .max_light_lines(0)
        .x_labels(6)
        .label_style(("sans-serif", 16))
        .x_desc("Share of the throughput without middleware (median and 95% interval)")
        .draw()?;

    let text = |side| TextStyle::from(("sans-serif", 17)).pos(Pos::new(side, VPos::Center));
    for (row, contender) in (0..).map(f64::from).zip(Contender::ALL) {
        let ratios = rounds.throughput(contender, Contender::Bare);
        let (median, (low, high)) = (ratios.median(), ratios.interval());
        let colour = if contender.is_this_crate() { OURS } else { PEERS };
        let plot = chart.plotting_area();
        plot.draw(&Rectangle::new([(0.0, row - 0.35), (median, row + 0.35)], colour.filled()))?;
        plot.draw(&PathElement::new([(low, row), (high, row)], BLACK.stroke_width(2)))?;
        plot.draw(&Text::new(format!("{median:.2}"), (high + 0.015, row), text(HPos::Left)))?;
        let (x, y) = chart.backend_coord(&(0.0, row));
        canvas.draw_text(contender.name(), &text(HPos::Right), (x - 10, y))?;
    }
    Ok(canvas.present()?)
}
