//! The chart of goodput against offered load, in the README.

use std::error::Error;

use plotters::prelude::*;
use reqwest_resilience::Resilience;

use super::capacity::{self, TUNING};
use super::client::Setup;
use crate::support::server::Link;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/goodput.svg");
const OFFERED: [f64; 12] =
    [25.0, 50.0, 75.0, 90.0, 100.0, 110.0, 125.0, 150.0, 200.0, 300.0, 400.0, 500.0];

/// A line's name, its colour, its width, and its client.
type Line = (&'static str, RGBColor, u32, fn() -> Setup);

const LINES: [Line; 4] = [
    ("tower, with a limit tuned by hand", RGBColor(0xa0, 0xae, 0xc0), 7, || Setup::Tower(TUNING)),
    ("This crate, Concurrency::adaptive()", RGBColor(0x2b, 0x6c, 0xb0), 3, || {
        Setup::ours(capacity::adaptive())
    }),
    ("This crate, no limit", RGBColor(0x63, 0xb3, 0xed), 2, || Setup::ours(Resilience::builder())),
    ("reqwest-retry", RGBColor(0xc0, 0x56, 0x21), 2, || Setup::Retry),
];

pub(super) async fn draw() -> Result<(), Box<dyn Error>> {
    let canvas = SVGBackend::new(PATH, (760, 440)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption("Five minutes of load on a server that can do 100 a second", ("sans-serif", 22))
        .margin(16)
        .x_label_area_size(48)
        .y_label_area_size(60)
        .build_cartesian_2d(0.0..510.0, 0.0..110.0)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(("sans-serif", 16))
        .x_label_formatter(&|rate| format!("{rate}"))
        .y_label_formatter(&|rate| format!("{rate}"))
        .x_desc("Calls offered a second")
        .y_desc("Calls that succeed a second")
        .draw()?;
    for (name, colour, width, setup) in LINES {
        let mut points = vec![(0.0, 0.0)];
        for offered in OFFERED {
            points.push((
                offered,
                capacity::offer(offered, setup(), Link::InProcess).await.goodput(),
            ));
        }
        let style = colour.stroke_width(width);
        let series = chart.draw_series([PathElement::new(points, style)])?;
        series.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::MiddleRight).label_font(("sans-serif", 17));
    legend.background_style(WHITE).draw()?;
    Ok(canvas.present()?)
}
